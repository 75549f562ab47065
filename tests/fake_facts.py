"""Facts about a made-up photo."""

from raincap.facts import TAGS, THINGS, Facts, Findings


def facts_of(*holding, strength=2, found=None, classes=None, place=None):
    """`found` lists the objects, each a name or a name and a score. With None, the model has no detector."""
    tags = {tag: 0.9 if tag in holding else 0.01 for tag in TAGS}
    findings = None
    if found is not None:
        scored = [(each, 0.95) if isinstance(each, str) else each for each in found]
        candidates = [{"name": name, "score": score, "box": [0.1, 0.1, 0.4, 0.4]} for name, score in scored]
        findings = Findings(candidates, {"kite": 0.0, "clock": 0.0, "dog": 0.0, "cat": 0.0} | (classes or {}))
        tags |= {tag: findings.chance_of(tag) for tag in THINGS}
    return Facts(tags, strength, {place: 0.9} if place else {}, findings=findings)
