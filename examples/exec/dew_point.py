#!/usr/bin/env python3
"""Adds the dew point to each reading, as an `exec` program."""

import json
import math
import sys


def dew_point(temp: float, humidity: float) -> float:
    """The Magnus formula, for degrees Celsius and percent."""
    gamma = math.log(humidity / 100) + 17.62 * temp / (243.12 + temp)
    return round(243.12 * gamma / (17.62 - gamma), 1)


def main() -> None:
    for line in sys.stdin:
        record = json.loads(line)
        try:
            reading = record["value"]
            reading["dew_point"] = dew_point(reading["temp"], reading["humidity"])
        except (KeyError, TypeError, ValueError) as error:
            print(json.dumps({"fail": record["id"], "reason": f"no dew point: {error!r}"}))
        else:
            print(json.dumps({"emit": record["id"], "value": reading}))
            print(json.dumps({"ack": record["id"]}))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
