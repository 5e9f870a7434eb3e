"""Train the demo model on scenes that it generates. It takes about four minutes on an H100."""

import argparse
import logging
import sys
import time
from pathlib import Path

SECONDS_FOR_CONTACT_SHEET = 8


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=230, help="wall time, compilation included (default: 230)")
    parser.add_argument("--output", type=Path, default=Path("outputs/demo"), help="folder (default: outputs/demo)")
    parser.add_argument("--batch-size", type=int, default=8, help="clips a step (default: 8)")
    parser.add_argument("--size", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"), help="for a quick trial")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the scenes (default: 0)")
    args = parser.parse_args()
    if not 0 < args.seconds < float("inf") or min([args.batch_size, *(args.size or ())]) < 1:
        parser.error("--seconds, --batch-size and --size must be above 0")

    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import torch

    from sparse_dit.demo import pipeline, training

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    training.logger.setLevel(logging.INFO)
    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    size = tuple(args.size) if args.size else (pipeline.FRAMES, pipeline.HEIGHT, pipeline.WIDTH)
    if size[1] % pipeline.PATCH or size[2] % pipeline.PATCH:
        parser.error(f"--size: the height and the width must be multiples of {pipeline.PATCH}")
    args.output.mkdir(parents=True, exist_ok=True)
    steps = training.train(args.output, began + args.seconds - SECONDS_FOR_CONTACT_SHEET, size, args.batch_size, device)
    training.contact_sheet(args.output, size, device).save(args.output / "contact_sheet.png")
    print(f"{steps} steps in {time.monotonic() - began:.0f} s. The weights and a contact sheet are in {args.output}")


if __name__ == "__main__":
    main()
