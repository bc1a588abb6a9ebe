"""Progress lines in the manner of many trainers. <S> stands for the step, and <L> for the loss."""

from tqdm import tqdm

from dflashctl.agent.logs.analyzer import LogAnalyzer

FORMATS = {
    "name=value": "step=<S>/90 loss=<L> acc=0.5 lr=3e-04 tok/s=900",
    "flags": "step=<S> loss=<L> overflow=False clipped=True",
    "json": '{"epoch": 1, "update": 0.5, "loss": "<L>", "num_updates": "<S>", "loss_scale": "8"}',
    "a total and its parts": "[03/04 05:06:07 ev]: eta: 1:02:03  iter: <S>  total_loss: <L>  "
    "loss_cls: 0.5  loss_box: 0.25",
    "a mean beside the loss": "Epoch 1, batch <S>, loss[loss=<L>, over 9.00 frames], "
    "tot_loss[loss=0.5, over 90.00 frames], batch size: 5",
    "brackets": "Train: [2/5][<S>/90]\teta 0:00:09 lr 0.001\ttime 0.5 (0.5)\tloss <L> (0.75)",
    "a fraction after the loss": "loss: <L>  [  <S>/900]",
    "a rank's fraction": "INFO [t.py:9] (0/4) epoch 2, batch <S>, loss <L>",
    "names after numbers": "INFO: 2epoch:train:1-<S>batch: iter_time=0.01, loss_ctc=9.5, loss=<L>",
    "words in names": " iteration   <S>/  90 | consumed samples: 64 | lm loss: <L> | "
    "loss scale: 1.0 | aux_loss: 0.5 | number of nan iterations:   0 |",
    "a global step": "epoch 0, iteration <S>/90 | global_step: <S> | reduced_train_loss: <L>"
    " | val_loss: 9.5",
    "another word for the loss": "Step <S>/  90; acc: 3.5; xent: <L>; 900/800 tok/s;   3 sec",
    "a name before the step": "Average loss at step <S>: <L>",
    "a sentence": "epoch: 1 step: <S>, loss is <L>",
    "a tensor": "train step <S>: loss=tensor(<L>, device='cuda:0')",
    "a short name for the loss": "<epoch:  2, iter: <S>, lr:1e-04> l_pix: <L>",
    "unnamed numbers": "7 <S> Loss=<L> Time=0.04",
    "an unknown name": "wave <S> | clients 4 | loss <L>",
    "epochs alone": "Epoch <S>/90 - Train Loss: <L> - Val Loss: 9.5",
    "an epoch's heading": "Epoch <S>/90\n-----\ntrain Loss: <L> Acc: 0.5\nval Loss: 9.5 Acc: 0.25",
    "a block": "INFO [step=<S>/90]\n    optim/grad_norm=1.5\n    train/CrossEntropyLoss=<L>\n"
    "    train/ZLoss=0.01",
    "an event": 'step=<S>\nLOG {"key": "train_loss", "value": <L>, "metadata": {"lineno": 7}}',
    "rows": "| time/      |    |\n|    iterations | 2 |\n|    total_timesteps | <S> |\n"
    "| train/     |    |\n|    entropy_loss | -1.5 |\n|    loss | <L> |\n|    value_loss | 0.5 |",
    "columns": "epoch   iteration   main/loss   validation/main/loss\n1   <S>   <L>   9.5",
    "csv": "step,loss,lr\n<S>,<L>,0.001",
    "columns in a bar": "  Epoch  GPU_mem   loss  Size\n   3/50   2.5G   <L>   640: 39% ━━╸─── "
    "<S>/90 2.5it/s\n  Class  Images  mAP50: 100%|##| 4/4 [00:01<00:00,  4.0it/s]",
    "keras 2": "Epoch 2/9\n<S>/90 [==>.....] - ETA: 3s - loss: <L> - accuracy: 0.5",
    "keras 3": "Epoch 2/9\n <S>/90 ━━━━━━━━━━ 3s 5ms/step - accuracy: 0.5 - loss: <L>",
    "rich": "Epoch 3/9  ━━━━╸━━━━ <S>/90 0:00:01 • 0:00:09 30.5it/s v_num: 0.000 train_loss: <L>",
    "a bar's label": "Train Epoch: 2 Loss: <L> Acc@1 70.5:  10%|█  | <S>/90 [00:05<00:45, 2.0it/s]",
    "a bar and a dict": " 10%|█  | <S>/90 [00:05<00:45, 2.0it/s]{'loss': <L>, 'epoch': 0.5}",
}


def written(form, steps, loss=None):
    return "".join(
        form.replace("<S>", str(step)).replace("<L>", loss or f"2.{step}") + "\n" for step in steps
    )


def bar(done, total, label="", postfix=None, **options):
    return "\r" + tqdm.format_meter(done, total, done / 2, prefix=label, postfix=postfix, **options)


def tracked(text, pattern=None):
    analyzer = LogAnalyzer(pattern)
    analyzer.feed(text + "\n")
    return analyzer.tracker
