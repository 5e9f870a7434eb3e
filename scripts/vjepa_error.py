"""Each method's attention error in four layers of the pretrained V-JEPA 2, which it downloads (1.3 GB)."""

import argparse
import itertools
import statistics
import sys
from pathlib import Path

FRAMES, LAYERS = 64, (1, 4, 8, 12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--video", type=Path, help="default: a pan over scikit-image's astronaut, from NASA")
    parser.add_argument("--sink-frames", default="1", help="default: 1")
    parser.add_argument("--sparsity", default="0.7", help="default: 0.7")
    args = parser.parse_args()

    import imageio.v2 as imageio
    from PIL import Image
    from skimage import data
    from transformers import AutoModel

    from sparse_dit.config import METHODS, SparseConfig
    from sparse_dit.tools.accuracy import vjepa
    from sparse_dit.tools.output.tables import text_table

    try:
        config = SparseConfig(sparsity=args.sparsity, sink_frames=args.sink_frames)
        if args.video:
            frames = list(map(Image.fromarray, itertools.islice(imageio.get_reader(args.video).iter_data(), FRAMES)))
        else:
            frames = vjepa.pan(Image.fromarray(data.astronaut()), FRAMES)
        model = AutoModel.from_pretrained(vjepa.MODEL, attn_implementation="sdpa")
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    found = vjepa.layer_errors(model, frames, LAYERS, sparsity=config.sparsity, sink_frames=config.sink_frames)
    layers = dict(zip(map(str, LAYERS), found, strict=True))
    layers["mean"] = {method: statistics.mean(errors[method] for errors in layers.values()) for method in METHODS}
    rows = [[name, *(f"{errors[method]:.4f}" for method in METHODS)] for name, errors in layers.items()]
    print(f"Relative attention error of {vjepa.MODEL} over {len(frames)} frames, with {config.changes()}\n")
    print(text_table([["layer", *METHODS], *rows]))


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    main()
