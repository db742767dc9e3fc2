def row(name, ours, **peers):
    timings = {peer: {"median_us": time, "spread": 0.01} for peer, time in {"ours": ours, **peers}.items()}
    return {"name": name, "backend": "cutile", "status": "ok", "time": timings.pop("ours"), "peers": timings}
