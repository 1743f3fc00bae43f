"""Recordings of one host whose veth interfaces each exist for an hour."""

import numpy as np
import polars as pl

START = 1_704_067_200
INTERVAL_SECONDS = 600
RECORDS_PER_DAY = 144
NET_COLUMNS = ["rxpck/s", "txpck/s", "rxkB/s", "txkB/s", "rxerr/s", "txerr/s", "coll/s", "rxdrop/s", "txdrop/s"]
FAULT_RECORD_COUNT = 12


def make_activities(day_count, veths_per_hour):
    """Return the rows of the CPU and network activities. The CPU is saturated in the last records."""
    rng, record_count = np.random.default_rng(0), day_count * RECORDS_PER_DAY
    usage = rng.normal(20, 1, record_count).round(2)
    usage[-FAULT_RECORD_COUNT:] = 99
    cpu = pl.DataFrame({"time": START + INTERVAL_SECONDS * np.arange(record_count), "CPU": -1, "%user": usage})
    net = cpu.select("time").join(
        pl.DataFrame({"index": range(veths_per_hour)}), how="cross", maintain_order="left_right"
    )
    net = net.select("time", IFACE=pl.format("veth{}x{}", (pl.col("time") - START) // 3600, "index"))
    return cpu, net.with_columns(pl.Series(name, rng.normal(50, 1, net.height).round(2)) for name in NET_COLUMNS)


def make_long_table(day_count, veths_per_hour):
    cpu, net = make_activities(day_count, veths_per_hour)
    net = net.unpivot(index=["time", "IFACE"])
    parts = [
        cpu.select("time", metric=pl.lit("cpu.%user"), value="%user"),
        net.select("time", metric=pl.format("net[{}].{}", "IFACE", "variable"), value="value"),
    ]
    return pl.concat(parts).with_columns(host=pl.lit("node")).sort("time", maintain_order=True)


def write_recording(directory, file_format, day_count, veths_per_hour):
    directory.mkdir()
    if file_format == "long CSV":
        make_long_table(day_count, veths_per_hour).write_csv(directory / "data")
    elif file_format == "long Parquet":
        make_long_table(day_count, veths_per_hour).write_parquet(directory / "data")
    else:
        activities = make_activities(day_count, veths_per_hour)
        days_per_file = 1 if file_format == "daily sadf" else day_count
        for index in range(day_count // days_per_file):
            is_selected = (pl.col("time") - START) // (86_400 * days_per_file) == index
            text = "".join(format_sadf(rows.filter(is_selected)) for rows in activities)
            (directory / f"sa{index + 1:02}").write_text(text)
    return directory


def format_sadf(rows):
    prefix = {"# hostname": pl.lit("node"), "interval": pl.lit(INTERVAL_SECONDS), "timestamp": pl.col("time")}
    return rows.select(**prefix).hstack(rows.drop("time")).write_csv(separator=";")
