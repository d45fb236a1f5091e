"""Train a YOLOv3 config with the stock head and with ours, over optimizers, rates and lengths.

Both get the same settings and plain NMS. Run it again to resume.
"""

import argparse
import itertools
from pathlib import Path

from wlu_mmdet.engine.configs.files import load_config
from wlu_mmdet.experiments.ablate.rows import Row
from wlu_mmdet.experiments.ablate.trials import Trials
from wlu_mmdet.models.plan import Plan
from wlu_mmdet.postprocess.pipeline import PostProcessor

HEADS = (Row("Stock", "yolov3_d53_416"), Row("Ours", "yolo_wlu_d53_416_loss"))
OPTIMIZERS = dict(SGD=dict(momentum=0.9, weight_decay=0.0005), AdamW=dict(weight_decay=0.05))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="an iteration-based one, as `wlu init` writes")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/compare_heads"))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--rates", nargs="+", type=float, default=[0.0005, 0.003])
    parser.add_argument("--steps", nargs="+", type=int, default=[250, 1000])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    print("| Optimizer | Rate | Steps | Stock | Ours |\n|---|---|---|---|---|")
    for name, steps, rate in itertools.product(args.optimizers, args.steps, args.rates):
        cfg = load_config(args.config, {"train_dataloader.batch_size": 8})
        cfg.optim_wrapper.optimizer = dict(type=name, lr=rate, foreach=True, **OPTIMIZERS[name])
        cfg.train_cfg.max_iters, cfg.param_scheduler[0].end = steps, steps // 20
        trials, cells = Trials(cfg, args.out), [name, rate, steps]
        for row in HEADS:
            trial = trials.get(row.head, row.head["loss_wh"]["loss_weight"], args.seed)
            plan = Plan.of(trial.model(), row.post(PostProcessor.parse(cfg.model.test_cfg)))
            cells.append(f"{100 * plan.finish(trial.test).mean_ap():.1f}")
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
