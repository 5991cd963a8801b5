"""Fine-tunes a pretrained ResNet, with BatchNorm statistics over a batch that need not fit.

    python examples/finetune_resnet.py
    python examples/finetune_resnet.py --images flowers/ --batch-size 256 --memory 2GiB

The folder has a subfolder of images for each class. Without one, generated images stand in.
"""

import argparse
import itertools
import random
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import FakeData, ImageFolder

import wholebatch as wb


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, help="a folder with a subfolder for each class")
    parser.add_argument("--model", default="hf-hub:timm/resnet18.a1_in1k", help="a name for timm")
    parser.add_argument("--memory", default="512MiB", help="the budget (default: %(default)s)")
    parser.add_argument("--spill", help="a folder for activations that would be recomputed")
    parser.add_argument("--batch-size", type=int, default=64, help="images in a step")
    parser.add_argument("--size", type=int, default=224, help="the side of an image in pixels")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, help="a file to save the tuned weights in")
    args = parser.parse_args(argv)
    if min(args.steps, args.size, args.batch_size - 1) < 1:
        parser.error("--steps and --size must be 1 or more, and --batch-size 2 or more")

    if args.images:
        try:
            images = ImageFolder(args.images)
        except OSError as error:
            parser.error(f"{args.images} needs a subfolder of images for each class: {error}")
        classes = len(images.classes)
    else:
        print("No --images were given, so this trains on noise with random labels.")
        classes = 10
        images = FakeData(args.batch_size, (3, args.size, args.size), classes)

    random.seed(0)  # For the crops.
    torch.manual_seed(0)
    model = timm.create_model(args.model, pretrained=True, num_classes=classes)
    model.to(args.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    config = timm.data.resolve_data_config({"img_size": args.size}, model=model)
    images.transform = timm.data.create_transform(**config, is_training=True)
    loader = DataLoader(images, min(args.batch_size, len(images)), shuffle=True, drop_last=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    for step, (x, y) in enumerate(itertools.islice(batches, args.steps), 1):
        with wb.budget(args.memory, spill=args.spill) as run:
            logits = model(wb.split(x).to(args.device))
            loss = F.cross_entropy(logits, y.to(args.device))
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        if step == 1:
            print(run.report)
        print(f"step {step}: loss {loss.item():.3f}", flush=True)

    if args.output:
        torch.save(model.state_dict(), args.output)


if __name__ == "__main__":
    main()
