import argparse

import benchmarks.models
from benchmarks.harness import DTYPES, empty_cache, hardware
from benchmarks.models import inference, serving, training, zoo

PARTS = {
    "inference": inference.compare,
    "explain": inference.check_explanation,
    "training": training.compare,
    "start": serving.first_generate,
    "frozen": serving.frozen_requests,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=benchmarks.models.__doc__)
    parser.add_argument("names", nargs="*", default=list(zoo.MODELS), help=", ".join(zoo.MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["fp32", "bf16"])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--batch", type=int, default=1, help="multiplies the size of every input")
    parser.add_argument("--random-weights", action="store_true", help="download no weights")
    arguments = parser.parse_args()
    print(hardware(zoo.DEVICE), flush=True)
    with empty_cache():
        for part in arguments.parts:
            PARTS[part](arguments)


if __name__ == "__main__":
    main()
