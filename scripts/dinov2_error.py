"""Each method's attention error in every layer of the pretrained DINOv2-small, which it downloads (88 MB)."""

import argparse
import statistics
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="a photograph (default: scikit-image's astronaut, from NASA)")
    parser.add_argument("--sparsity", default="0.7", help="default: 0.7")
    args = parser.parse_args()

    from PIL import Image
    from skimage import data
    from transformers import AutoModel

    from sparse_dit.config import METHODS, SparseConfig
    from sparse_dit.tools.accuracy import dinov2
    from sparse_dit.tools.output.tables import text_table

    try:
        sparsity = SparseConfig(sparsity=args.sparsity).sparsity
        photograph = Image.open(args.image) if args.image else Image.fromarray(data.astronaut())
        model = AutoModel.from_pretrained(dinov2.MODEL, attn_implementation="sdpa")
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    layers = {str(number): errors for number, errors in enumerate(dinov2.layer_errors(model, photograph, sparsity))}
    layers["mean"] = {method: statistics.mean(errors[method] for errors in layers.values()) for method in METHODS}
    rows = [[name, *(f"{errors[method]:.4f}" for method in METHODS)] for name, errors in layers.items()]
    print(f"Relative attention error of {dinov2.MODEL} at {dinov2.SIDE}x{dinov2.SIDE}, sparsity {sparsity}\n")
    print(text_table([["layer", *METHODS], *rows]))


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    main()
