"""Two batches side by side, beside their amplified difference."""

import torch


def side_by_side(reference: torch.Tensor, candidate: torch.Tensor, amplify: float) -> torch.Tensor:
    """[frames, height, width, channels] in 0..1 to RGB frames three times as wide.

    The first three channels are shown. The difference is the largest over all channels, so that none can hide.
    """
    frames, height, width, channels = reference.shape
    shown = slice(3 if channels >= 3 else 1)
    picture = torch.empty(frames, height, 3 * width, 3)
    for frame, a, b in zip(picture, reference, candidate, strict=True):
        a, b = a.cpu().float(), b.cpu().float()
        left, middle, right = frame.chunk(3, dim=1)
        left.copy_(a[..., shown])
        middle.copy_(b[..., shown])
        right.copy_((a - b).abs().amax(dim=-1, keepdim=True) * amplify)
    return picture.clamp_(0, 1)


def latent_frames(samples: torch.Tensor, low: float, peak: float) -> torch.Tensor:
    """An audio, image or video latent, [batch, channels, ...], as frames with `low` at 0 and `low + peak` at 1."""
    frames = (samples.cpu().float().movedim(1, -1) - low) / peak
    return frames.unsqueeze(1) if frames.dim() == 3 else frames.flatten(0, -4)
