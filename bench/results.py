"""What one comparison recorded, with its variants reduced to one figure for each peer."""


class Result:
    def __init__(self, table, details):
        self.table, self.details, self.case = table, details, details["case"]
        seconds = details["seconds"]
        self.ours, self.limit = seconds["fastopt"], seconds.get("limit")
        self.own_variants = {name: value for name, value in seconds.items() if name.startswith("fastopt, ")}
        peer_names = [name for name in seconds if name != "limit" and not name.startswith("fastopt")]
        self.peers = {}  # None for one that is not installed
        for name in peer_names:
            peer = name.partition(",")[0]
            self.peers[peer] = min(filter(None, [self.peers.get(peer), seconds[name]]), default=None)
        self.fastest = min((name for name in peer_names if seconds[name]), key=seconds.get, default=None)
        self.ratio = seconds[self.fastest] / self.ours if self.fastest else None
