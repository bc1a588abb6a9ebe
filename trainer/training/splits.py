"""Splitting a run's data into documents to train on and held-out documents to validate on."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainer.config.settings import Settings
from trainer.data.dataset import Data
from trainer.data.legacy_chat import LegacyChat
from trainer.data.token_cache import TokenCache, cached
from trainer.data.tokenization import Document, Tally, Tokenizer
from trainer.model import DrafterConfig
from trainer.target.loading import Target
from trainer.target.responses import with_responses
from trainer.utils.errors import InputError


def rows_to_hold_out(settings: Settings, data: Data) -> int:
    if settings.held_out_rows is None:
        return 0 if settings.held_out_data else min(64, data.count // 50)
    if settings.held_out_rows >= data.count:
        raise InputError(
            f"holding out {settings.held_out_rows} of {data.count} rows leaves none to train on",
            "lower --held-out-rows",
        )
    return settings.held_out_rows


@dataclass(frozen=True)
class Corpus:
    target: Target
    settings: Settings
    limit: int
    """The maximum number of tokens in a document."""
    mask_token_id: int
    window: int | None = None
    """The drafter's sliding window, which lets it train on the end of a long prompt."""

    @staticmethod
    def of(target: Target, settings: Settings, tokens: int, config: DrafterConfig) -> "Corpus":
        """The corpus for this drafter, and for batches of this many tokens."""
        limit = min(tokens, target.context)
        return Corpus(target, settings, limit, config.mask_token_id, config.common_window)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(
            self.target.tokenizer,
            self.target.chat,
            self.limit,
            self.mask_token_id,
            self.settings.skip_bad,
            self.window,
            warm=bool(self.settings.init_from),
        )

    def split(
        self, data: Data, held: int, more: Data | None
    ) -> tuple[TokenCache, list[TokenCache]]:
        """Return the training documents, and one cache for each source of held-out ones."""
        if data.legacy:
            target = self.target
            target.chat = LegacyChat(target.tokenizer, target.stop_ids, self.settings.thinking)
            more = more.as_legacy if more else None
        # Evenly spaced, since a file is often sorted by its rows' source or length.
        chosen = frozenset((2 * n + 1) * data.count // (2 * held) for n in range(held))
        training = self._load("data", data, "responses.jsonl", chosen, take_chosen=False)
        if not len(training):
            raise InputError(
                "nothing to train on: every row was dropped",
                "give longer responses, or raise --batch-tokens if the prompts fill it",
            )
        label, held_out = "held-out data", []
        if held:
            held_out.append(self._load(label, data, "responses.jsonl", chosen, take_chosen=True))
        if more:
            answers = f"held-out-{more.fingerprint}.jsonl"
            held_out.append(self._load(label, more, answers, frozenset(), take_chosen=False))
        return training, [documents for documents in held_out if len(documents)]

    def _load(
        self, label: str, data: Data, answers: str, chosen: frozenset[int], *, take_chosen: bool
    ) -> TokenCache:
        target, settings = self.target, self.settings

        def make(tally: Tally) -> Iterator[Document]:
            rows = with_responses(data, target, settings, settings.output / answers)
            wanted = (row for index, row in enumerate(rows) if (index in chosen) == take_chosen)
            return self.tokenizer().documents(wanted, tally)

        key = [data.fingerprint, len(chosen), take_chosen]
        key += [target.tokenization, self.limit, self.mask_token_id]
        if not (data.plain or data.legacy):
            # A cache from release 0.2.0 holds other tokens for such rows.
            key += ["reasoning, tool calls and weights"]
        if self.window:
            key += [f"window {self.window}"]
        if data.unanswered:
            key += [target.fingerprint, settings.max_new_tokens, *settings.sampling_key]
        documents = cached(settings.token_cache or settings.output / "tokens", key, make)
        documents.tally.announce(label, self.limit)
        return documents
