"""Train the demo model on scenes that it generates. It takes about four minutes on an H100."""

import argparse
import logging
import sys
import time
import types
from pathlib import Path

# Training uses nothing of the package outside demo/, so its import hooks are left out.
sys.modules["sparse_dit"] = types.ModuleType("sparse_dit")
sys.modules["sparse_dit"].__path__ = [str(Path(__file__).resolve().parents[1] / "sparse_dit")]

SECONDS_FOR_CONTACT_SHEET = 8


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=230, help="wall time, compilation included (default: 230)")
    parser.add_argument("--output", type=Path, default=Path("outputs/demo"), help="folder (default: outputs/demo)")
    parser.add_argument("--batch-size", type=int, default=8, help="clips a step (default: 8)")
    parser.add_argument("--size", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"), help="for a quick trial")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    import torch

    from sparse_dit.demo import pipeline, training

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    training.logger.setLevel(logging.INFO)
    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    size = tuple(args.size) if args.size else (pipeline.FRAMES, pipeline.HEIGHT, pipeline.WIDTH)
    args.output.mkdir(parents=True, exist_ok=True)
    steps = training.train(args.output, began + args.seconds - SECONDS_FOR_CONTACT_SHEET, size, args.batch_size, device)
    training.contact_sheet(args.output, size, device).save(args.output / "contact_sheet.png")
    print(f"{steps} steps in {time.monotonic() - began:.0f} s. The weights and a contact sheet are in {args.output}")


if __name__ == "__main__":
    main()
