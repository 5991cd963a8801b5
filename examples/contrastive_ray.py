"""The training loop of contrastive.py, unchanged, in the workers of Ray Train.

    python examples/contrastive_ray.py --workers 2 --batch 1024 --memory 64MiB

Ray starts the processes and makes their group. Leave out `ray.train.torch.prepare_model`: it would
wrap the model in DistributedDataParallel, which a block with `batch_across` replaces.
"""

from pathlib import Path

import contrastive
import launch
import ray.cloudpickle
import ray.train.torch
import torch


def main(argv: list[str] | None = None) -> None:
    parser = launch.make_parser(__doc__)
    parser.add_argument("--workers", type=launch.positive, default=2)
    parser.add_argument("--storage", type=Path, help="for Ray's records (default: ~/ray_results)")
    args, lines = contrastive.parse(parser, argv)

    def in_each_worker() -> None:
        ray.train.report(contrastive.train(args, lines, ray.train.torch.get_device()))

    for module in (contrastive, launch):  # A worker on another machine does not have these files.
        ray.cloudpickle.register_pickle_by_value(module)
    ray.train.torch.TorchTrainer(
        in_each_worker,
        scaling_config=ray.train.ScalingConfig(
            num_workers=args.workers, use_gpu=torch.cuda.is_available() and not args.cpu
        ),
        run_config=ray.train.RunConfig(storage_path=args.storage and str(args.storage.resolve())),
    ).fit()


if __name__ == "__main__":
    main()
