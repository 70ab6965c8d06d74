"""A shard's upload in parts beside one PUT, to a bucket that throttles each connection.

python -m scripts.benchmarks.upload [--size 128MiB] [--rate 10MB]
"""

import argparse
import os
import time
from pathlib import Path

from scripts.testbed.s3 import NO_CLOUD, Objects, s3_server
from workers.io.bucket import Bucket, unique_mark
from workers.runtime.machine import parse_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="128MiB")
    parser.add_argument("--rate", type=parse_size, default="10MB", help="a second, per connection")
    args = parser.parse_args()
    data = os.urandom(args.size)
    with s3_server() as gateway:
        os.environ.update(NO_CLOUD, AWS_ENDPOINT_URL=gateway.url, NO_PROXY="127.0.0.1")
        objects = Objects(gateway, "uploads")
        bucket = Bucket(objects.url)
        bucket.put(Path("first"), [b"so that neither upload pays for the imports"])
        gateway.upload_rate = args.rate
        seconds = []
        print("Upload | Seconds | MB/s")
        for name, put in (("One PUT", bucket.put), ("In parts", bucket.put_unique)):
            key = f"shard-{unique_mark()}"
            started = time.perf_counter()
            put(Path(key), [data])
            seconds.append(time.perf_counter() - started)
            if objects.get(key) != data:
                raise SystemExit(f"{name}: the bucket holds other bytes")
            print(f"{name} | {seconds[-1]:.2f} | {len(data) / seconds[-1] / 1e6:.1f}")
    print(f"In parts it is {seconds[0] / seconds[1]:.1f} times as fast.")


if __name__ == "__main__":
    main()
