"""How well agreement with a reference ranks its sizes and precisions, against their true AP."""

import argparse
from itertools import combinations

import numpy as np
from tabulate import tabulate

from detection import Detector, evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", help="a model that can be resized")
    parser.add_argument("data", help="labelled images")
    parser.add_argument("others", nargs="*", help="further models, such as its int8 file")
    parser.add_argument("--sizes", type=int, nargs="+", default=[640, 576, 512, 416, 320, 256])
    args = parser.parse_args()
    cases = [(args.reference, size, "fp32") for size in args.sizes]
    cases += [(args.reference, size, "int16") for size in args.sizes[::2]]
    rows = []
    for model, size, precision in [*cases, *((model, None, None) for model in args.others)]:
        detector = Detector.load(model, image_size=size, precision=precision)
        agreement = evaluate(detector, args.data, reference=args.reference).agreement
        rows.append(
            [detector.model.name, size, precision, evaluate(detector, args.data).ap, agreement.ap]
        )
    print(tabulate(rows, ("Model", "Size", "Precision", "AP", "Agreement AP"), floatfmt=".4f"))
    figures = np.array([row[3:] for row in rows])
    pairs = [a - b for a, b in combinations(figures, 2) if abs(a[0] - b[0]) >= 0.01]
    print(f"Spearman's correlation: {np.corrcoef(figures.argsort(0).argsort(0).T)[0, 1]:.2f}")
    alike = sum(difference.prod() > 0 for difference in pairs)
    print(f"Of {len(pairs)} pairs that differ by 0.01 in AP, {alike} are in the same order.")


if __name__ == "__main__":
    main()
