"""A run's devices, precision and batch shape, with the defaults filled in."""

import itertools
from dataclasses import dataclass, field, replace

import torch

from trainer.config.rank_env import RankEnv
from trainer.config.settings import Settings
from trainer.data.packing import Shape
from trainer.devices import Group, choose_devices, choose_dtype, choose_groups, group_name
from trainer.distributed.routes import Pair, crosses_gpus, pairs_within
from trainer.distributed.weight_sync import share_out
from trainer.loss import Weighting
from trainer.model import Drafter
from trainer.tuned.parts import Part, Tuning
from trainer.utils import log
from trainer.utils.errors import InputError


@dataclass(frozen=True)
class Plan:
    target_devices: list[torch.device]
    """One for each target thread: the first of its group, if the target is split."""
    drafter_devices: list[torch.device]
    dtype: torch.dtype
    shape: Shape
    batches_per_step: int
    """The total over all ranks."""
    weighting: Weighting
    rank_env: RankEnv = field(default_factory=RankEnv)
    tuning: Tuning = Tuning()  # noqa: RUF009 - it is frozen
    staged_routes: frozenset[Pair] = frozenset()
    """The pairs of GPUs whose copies must go through the host's memory."""
    optimizer: str = "adamw"
    split_targets: tuple[Group, ...] = ()
    """The devices of each target thread, if any thread has several."""

    @staticmethod
    def of(settings: Settings, rank_env: RankEnv | None = None) -> "Plan":
        targets = choose_groups(settings.target_devices)
        drafters = choose_devices(settings.drafter_devices or [str(targets[0][0])])
        dtype = choose_dtype(settings.dtype, [*itertools.chain(*targets), *drafters])
        return Plan.on(targets, drafters, dtype, settings, rank_env or RankEnv())

    @staticmethod
    def on(
        targets: list[Group],
        drafters: list[torch.device],
        dtype: torch.dtype,
        settings: Settings,
        rank_env: RankEnv,
    ) -> "Plan":
        """Plan for these devices, which need not exist."""
        per_step = settings.batches_per_step
        if per_step < rank_env.size:
            raise InputError(
                f"batches_per_step is {per_step}, too few for {rank_env.size} ranks",
                f"it covers all ranks, so make --batches-per-step a multiple of {rank_env.size}",
            )
        if settings.optimizer == "muon" and settings.shard_optimizer:
            raise InputError(
                "Muon needs whole matrices, so its state cannot be sharded",
                "set --shard-optimizer false; Muon's state is half the size of AdamW's",
            )
        on_cuda = drafters[0].type == "cuda"
        shape = Shape(
            settings.batch_tokens or (3072 if on_cuda else 1024),
            settings.anchors or (512 if on_cuda else 32),
            settings.block_size,
        )
        weighting = Weighting(settings.loss_weights, settings.loss_gamma)
        tuning = Tuning()
        if settings.fast == "auto":
            tuning = Tuning.of(
                [*itertools.chain(*targets)], drafters, dtype, graphs=settings.cuda_graphs
            )
        if any(len(group) > 1 for group in targets):
            tuning = tuning.without(Part.TARGET_GRAPH)  # A graph holds the work of one GPU.
        plan = Plan(
            [],
            drafters,
            dtype,
            shape,
            per_step,
            weighting,
            rank_env,
            tuning,
            optimizer=settings.optimizer,
        )
        return plan.with_targets(targets)

    def with_targets(self, groups: list[Group]) -> "Plan":
        split = tuple(groups) if any(len(group) > 1 for group in groups) else ()
        return replace(self, target_devices=[group[0] for group in groups], split_targets=split)

    @property
    def target_groups(self) -> list[Group]:
        return list(self.split_targets) or [(device,) for device in self.target_devices]

    @property
    def all_target_devices(self) -> list[torch.device]:
        return [*itertools.chain(*self.target_groups)]

    @property
    def own_batches(self) -> int:
        """The number of batches that this rank handles in a step."""
        return self.rank_env.share_of(self.batches_per_step)

    @property
    def devices(self) -> list[torch.device]:
        return [*self.all_target_devices, *self.drafter_devices]

    @property
    def shares_a_gpu(self) -> bool:
        """Whether a target and a drafter take turns on a GPU, so their waits mean nothing."""
        return any(d.type == "cuda" and d in self.all_target_devices for d in self.drafter_devices)

    @property
    def gpu_pairs(self) -> list[Pair]:
        """Every route between two GPUs that the run may use."""
        senders = [*(group[-1] for group in self.target_groups), *self.drafter_devices]
        pairs = [
            *itertools.product(senders, self.drafter_devices),
            *pairs_within(self.split_targets),
        ]
        return [pair for pair in dict.fromkeys(pairs) if crosses_gpus(*pair)]

    def owners(self, drafter: Drafter) -> dict[str, int]:
        """The drafter thread that owns each weight. Ranks meet on their first drafter device."""
        spreads = self.tuning.spread_weights and self.rank_env.size == 1
        return share_out(drafter, len(self.drafter_devices[: self.own_batches]) if spreads else 1)

    def distribute(self, drafter: Drafter) -> Drafter:
        """Move each master weight from the CPU to its owner's device."""
        owners = self.owners(drafter)
        for name, weight in drafter.named_parameters():
            weight.data = weight.data.to(self.drafter_devices[owners[name]])
        return drafter

    def announce(self, drafter: Drafter) -> None:
        config, per_step = drafter.config, self.batches_per_step
        size = sum(weight.numel() for weight in drafter.parameters())
        kind = "DFlash2, " if config.method == "dflash2" else ""
        if config.sliding_window:
            kind += f"a window of {config.sliding_window}, "
        log.notice(
            f"drafter: {size:,} weights in {log.count(config.num_hidden_layers, 'layer')}, {kind}"
            f"taps {list(config.target_layer_ids)}, mask token {config.mask_token_id}"
        )
        log.notice(
            f"batches: {per_step} per step, each {self.shape.tokens} tokens "
            f"with {log.count(self.shape.anchors, 'block')} of {config.block_size}"
        )
        sides = (("target", map(group_name, self.target_groups)), ("drafter", self.drafter_devices))
        threads = [f"{side}-{i} on {d}" for side, devices in sides for i, d in enumerate(devices)]
        log.notice("threads: " + ", ".join(threads))
        if per_step % (drafters := self.rank_env.size * len(self.drafter_devices)):
            log.notice(
                f"some drafter threads will idle: make --batches-per-step ({per_step}) "
                f"a multiple of {drafters}"
            )
