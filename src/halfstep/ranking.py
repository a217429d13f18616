from halfstep.findings import about, ranked

__all__ = ["about", "ranked"]
