"""The paper's two losses, and the ones that the packaged model's recipes add."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.networks.restorer import Estimate
from raincap.networks.tensor_filters import gaussian
from raincap.research.training.recipe import RestorationWeights
from raincap.research.training.stage import Batch, Losses


def layer_loss(estimate: Estimate, light: Tensor, transmission: Tensor, streaks: Tensor) -> Tensor:
    """Eq. 7: ‖Â − A‖² + ‖T̂ − T‖² + ‖Ŝ − S‖², each as a mean over pixels."""
    pairs = ((estimate.light, light), (estimate.transmission, transmission), (estimate.streaks, streaks))
    return torch.stack([F.mse_loss(estimated, true) for estimated, true in pairs]).sum()


def feature_loss(source: Tensor, target: Tensor) -> Tensor:
    """Eq. 11: ‖F_S − F_T‖₁, as a mean over features."""
    return F.l1_loss(source.float(), target.float())


def squared_loss(source: Tensor, target: Tensor) -> Tensor:
    """‖F_S − F_T‖² / ‖F_T‖² for each photo, so that answering zero costs 1 whatever the encoder.

    Where rain leaves a feature uncertain, this is least at its mean. Eq. 11 is least at its median, often zero.
    """
    error, size = (each.float().square().flatten(1).mean(1) for each in (source - target, target))
    return (error / size.clamp(min=1e-12)).mean()


def direction_loss(source: Tensor, target: Tensor) -> Tensor:
    """One minus the cosine of F_S and F_T [B, L, D], each less F_T's mean over the photo.

    Where rain leaves a feature uncertain, Eq. 11 is least at the mean feature, which says nothing. This is not.
    """
    mean = target.float().mean(1, keepdim=True)
    return 1 - F.cosine_similarity(source.float() - mean, target.float() - mean, -1).mean()


def agreement_loss(logits: Tensor, clear_logits: Tensor) -> Tensor:
    """KL(clear ‖ rainy) between the decoder's next-token distributions [T, V], as a mean over tokens."""
    clear = clear_logits.detach().float().log_softmax(-1)
    return F.kl_div(logits.float().log_softmax(-1), clear, reduction="batchmean", log_target=True)


def answer_loss(log_odds: Tensor, answers: Sequence[bool]) -> Tensor:
    """The mean cross-entropy of yes-or-no answers. 0 if there are none."""
    truth = log_odds.new_tensor(answers)
    return F.binary_cross_entropy_with_logits(log_odds, truth, reduction="sum") / max(1, len(answers))


def box_overlap(first: Tensor, second: Tensor) -> Tensor:
    """The generalised IoU (Rezatofighi et al., 2019) of boxes [..., 4], which has a slope even where they are apart."""
    (low, high), (other_low, other_high) = first.chunk(2, -1), second.chunk(2, -1)
    shared = _area(high.minimum(other_high) - low.maximum(other_low))
    union = (_area(high - low) + _area(other_high - other_low) - shared).clamp(min=1e-9)
    hull = _area(high.maximum(other_high) - low.minimum(other_low)).clamp(min=1e-9)
    return shared / union - (hull - union) / hull


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0].clamp(min=0) * sides[..., 1].clamp(min=0)


def squared_weights(network: nn.Module) -> Tensor:
    return torch.stack([each.square().sum() for each in network.parameters() if each.ndim > 1]).sum()


def structure_loss(restored: Tensor, clean: Tensor) -> Tensor:
    """One minus SSIM's contrast and structure terms, at three scales. An encoder sees these more than levels."""
    terms = []
    with torch.autocast(clean.device.type, enabled=False):
        for scale in (1, 2, 4):
            x, y = F.avg_pool2d(restored, scale), F.avg_pool2d(clean, scale)
            moments = gaussian(torch.stack([x, y, x * y, x * x + y * y]), 2)
            mean_x, mean_y, product, squares = moments.unbind()
            covariance, variances = product - mean_x * mean_y, squares - mean_x**2 - mean_y**2
            terms.append(1 - ((2 * covariance + 1e-3) / (variances + 1e-3)).mean())
    return torch.stack(terms).mean()


def restoration_losses(estimate: Estimate, truth: Batch, weights: RestorationWeights) -> Losses:
    """Each loss that has a weight and a truth, and under "loss" their weighted sum."""
    terms = {"pixels": F.l1_loss(estimate.restored, truth["clean"])}
    if weights.structure:
        terms["structure"] = structure_loss(estimate.restored, truth["clean"])
    if weights.layers and "light" in truth:
        terms["layers"] = layer_loss(estimate, truth["light"], truth["transmission"], truth["streaks"])
    if weights.log_transmission and "transmission" in truth:
        true_log = truth["transmission"].clamp(min=1e-3).log()
        terms["log_transmission"] = F.l1_loss(estimate.transmission.log(), true_log)
    total = torch.stack([getattr(weights, name) * term for name, term in terms.items()]).sum()
    return {"loss": total, **terms}
