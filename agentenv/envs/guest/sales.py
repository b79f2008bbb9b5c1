"""The default tasks of DataAnalysis-v0. `start` writes the tables; any other word prints an answer.

It travels inside their scripts, so that the policy never finds it among its files.
"""

import collections
import csv
import os
import random
import statistics
import sys
from typing import Any

Table = list[dict[str, Any]]


def make_tables(draw: random.Random) -> dict[str, Table]:
    stores: Table = [
        {
            "store": f"S{number}",
            "region": draw.choice(["north", "south"])
            if number > 11
            else ("north", "south")[number % 2],
        }
        for number in range(10, 10 + draw.randint(8, 14))
    ]
    sales: Table = []
    slope = draw.uniform(0.02, 0.2)
    for number in range(draw.randint(300, 600)):
        price = round(draw.uniform(2, 80), 2)
        sales.append(
            {
                "sale": number,
                "date": f"2024-{draw.randint(1, 12):02}-{draw.randint(1, 28):02}",
                "store": draw.choice(stores)["store"],
                "price": price,
                "units": max(1, round(draw.gauss(20 - slope * price, 3))),
                "rating": draw.choice([None, 1, 2, 3, 4, 5]),
            }
        )
    return {"sales": sales, "stores": stores}


def answers(sales: Table, stores: Table) -> dict[str, object]:
    north = {store["store"] for store in stores if store["region"] == "north"}
    by_store: collections.Counter[str] = collections.Counter()
    by_month: collections.Counter[str] = collections.Counter()
    for sale in sales:
        by_store[sale["store"]] += sale["price"] * sale["units"]
        by_month[sale["date"][:7]] += sale["units"]
    prices, units = ([sale[column] for sale in sales] for column in ("price", "units"))
    return {
        "total-revenue": sum(by_store.values()),
        "mean-rating": statistics.fmean(sale["rating"] for sale in sales if sale["rating"]),
        "best-store": by_store.most_common(1)[0][0],
        "regional-revenue": sum(by_store[store] for store in north),
        "monthly-spread": statistics.stdev(by_month.values()),
        "price-effect": statistics.linear_regression(prices, units).slope,
    }


if __name__ == "__main__":
    tables = make_tables(random.Random(int(os.environ["AGENTENV_SEED"])))
    if sys.argv[1] != "start":
        print(answers(**tables)[sys.argv[1]])
        sys.exit()
    os.makedirs("/app/data", exist_ok=True)
    for name, rows in tables.items():
        with open(f"/app/data/{name}.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
