"""The module names of release 0.1.0, which programs still import. Each gives the names of the modules it became."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# An old module or package, and where its contents are now. The longest match counts.
MOVED: dict[str, tuple[str, ...]] = {
    "adaptation": ("research.adaptation",),
    "evaluation": ("research.evaluation",),
    "exporting": ("research.exporting",),
    "reproduction": ("research.reproduction",),
    "training": ("research.training",),
    "server.access": ("server.middleware",),
    "server.admission": ("server.middleware",),
    "server.outgoing": ("server.middleware",),
    "server.problems": ("server.middleware",),
    "server.metrics": ("server.worker",),
    "server.rain": ("server.uploads",),
    "server.running": ("server.app",),
    "video.certificates": ("video.streams",),
    "video.combining": ("video.selection",),
    "video.sampling": ("video.files",),
    "cli.caption_outputs": ("cli.caption",),
    "datasets.rainy_journal": ("datasets.rainy_format",),
    "datasets.rainy_photo": ("datasets.rainy_set",),
    "datasets.splits": ("datasets.captions",),
    "datasets.stored_pairs": ("datasets.pairs",),
    "media.gallery": ("outputs.gallery",),
    "media.imagefolder": ("outputs.writers",),
    "media.locks": ("storage",),
    "media.results": ("errors", "outputs.rows", "outputs.writers", "outputs.destinations"),
    **dict.fromkeys(["media.results_file", "media.row_log"], ("outputs.destinations",)),
    "media.sidecars": ("outputs.sidecars",),
    "media.video": ("media.formats",),
    "video.subtitles": ("outputs.writers",),
    **dict.fromkeys(["adaptation.folders", "adaptation.pacing"], ("research.adaptation.job",)),
    "cli.training_options": ("cli.train", "cli.training_run"),
    **dict.fromkeys(["evaluation.conditions", "evaluation.groups"], ("research.evaluation.plan",)),
    **dict.fromkeys(["evaluation.ngrams", "evaluation.rouge"], ("research.evaluation.overlap",)),
    "reproduction.pipeline": ("research.reproduction.report", "research.training.trainers"),
    "training.batches": ("research.training.stage",),
    "training.feature_store": ("research.training.feature_store", "research.training.captioning"),
    **dict.fromkeys(["training.matching", "training.restoring"], ("research.training.pair_stages",)),
    "training.loop": ("research.training.driver",),
    "training.muon": ("research.training.optimizers",),
    "training.runs": ("research.training.trainers",),
    "weather.fields": ("weather.image_ops",),
    "models": ("networks",),
    "models.attention": ("networks.smolvlm.language",),
    "models.beam_search": ("networks.attention_decoder",),
    "models.encoders": ("model.methods", "networks.backbone", "engines.torch"),
    "models.merging": ("model.merging",),
    "models.pixels": ("model.pixels", "networks.pixels"),
    "models.smolvlm.checkpoint": ("model.checkpoint", "model.smolvlm"),
    "models.smolvlm.search": ("model.search",),
    "models.folder": ("model.folder",),
    "models.sentences": ("model.sentences",),
    "models.settings": ("model.settings",),
    "models.trust": ("model.confidence", "model.caption", "model.pixels"),
    "speeds": ("choices",),
}
RENAMED = {
    "Encoder": "TorchMethod",
    "NewEncoder": "MatchedEncoder",
    "Result": "Caption",
    "SUFFIXES": "VIDEO_SUFFIXES",
    "read_journal": "read_progress",
    "SplitStage": "Stage",
    "publish": "copy_model",
    "BETA": "ROUGE_BETA",
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        homes = _homes(name.removeprefix("raincap.")) if name.startswith("raincap.") else []
        if not homes or not (found := find_spec(homes[0])):
            return None
        return ModuleSpec(name, self, loader_state=homes, is_package=found.submodule_search_locations is not None)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        names = vars(module)
        for home in module.__spec__.loader_state:
            names |= {name: each for name, each in vars(import_module(home)).items() if not name.startswith("__")}
        names |= {old: names[new] for old, new in RENAMED.items() if new in names}


def _homes(name: str) -> list[str]:
    old = max((old for old in MOVED if f"{name}.".startswith(f"{old}.")), key=len, default="")
    return [f"raincap.{new}{name.removeprefix(old)}" for new in MOVED.get(old, ())]


def install() -> None:
    sys.meta_path.append(_Finder())
