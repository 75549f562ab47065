"""What an evaluation found, as its JSON holds it."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel

from raincap.research.evaluation.statistics import Estimate


class Tracking(BaseModel):
    """How well confidence tracks each photo's CIDEr."""

    spearman: Estimate
    least_confident: Estimate  # the mean CIDEr of that third of the photos
    most_confident: Estimate


class Fact(BaseModel):
    share: Estimate
    count: int  # of the photos or questions that it is a share of


class Figures(BaseModel):
    """One method on some photos, in one weather or none."""

    method: str
    rain: bool
    weather: str | None = None
    severity: float | None = None
    scores: dict[str, float | None]  # in the COCO scorer's keys and scale
    intervals: dict[str, tuple[float, float]]
    # Eq. 11, to the target encoder's features for the photo as given. Another captioner's results have none.
    feature_distance: Estimate | None
    won_back: Estimate | None = None  # in rain: the share of the CIDEr that `plain` lost
    share_of_plain: Estimate | None = None  # with no rain added: CIDEr over `plain`'s on the same photos
    minus_matched: Estimate | None = None  # of another's method: its CIDEr less `matched`'s, paired
    p_against_matched: dict[str, float] = {}  # two-sided, paired, on the same photos and rain

    @property
    def mean_cider(self) -> Estimate | None:
        value = self.scores["CIDEr"]
        return None if value is None else Estimate(value, *self.intervals.get("CIDEr", (value, value)))


class Row(Figures):
    """Figures on all the photos, and lists with an entry for each."""

    tracking: Tracking | None = None
    facts: dict[str, Fact] = {}  # on photos as given, where the set has labels
    captions: list[str]
    cider: list[float] = []  # empty on a set too small for CIDEr
    confidence: list[float | None] = []
    visibility: list[float | None] = []
    blank: list[bool] = []


class Group(BaseModel):
    """The photos with one value of a metadata field. CIDEr weighs words as on the whole set."""

    field: str
    value: str
    photos: list[str]
    rows: list[Figures]


class Fidelity(BaseModel):
    """How near some photos are to their clean twins: in RGB, and in luma as deraining papers report it."""

    MEASURES: ClassVar = ("psnr", "ssim", "psnr_y", "ssim_y")

    psnr: Estimate  # dB
    ssim: Estimate
    psnr_y: Estimate
    ssim_y: Estimate
    minus_restored: dict[str, Estimate] = {}  # of another's restorer: each measure less the model's, paired


class Comparison(BaseModel):
    format_version: int = 1
    settings: dict[str, Any]
    papers_model: bool = False  # Only then do the rows have the paper's names.
    signature: str
    variants: dict[str, str]
    notes: list[str]
    photos: list[str]  # ids, in the order of each row's captions
    errors: list[str]
    rows: list[Row]
    groups: list[Group] = []
    references: Literal["captions", "twins"] = "captions"  # twins: `plain`'s caption of each clean twin
    fidelity: dict[str, Fidelity] = {}  # of the "input", of it "restored", and of each other restorer
