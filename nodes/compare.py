from typing import Any

from comfy_api.latest import io, ui

from .comparison.compare import Comparison, compare
from .comparison.visibility import AS_GOOD, Visibility
from .host import CATEGORY

DifferenceLink = io.Custom("INT8_DIFFERENCE")


def figures(result: Comparison) -> tuple[list[list[str]], str]:
    """The panel's figures, and what they mean."""
    if result.visibility is Visibility.IDENTICAL:
        return [], ""
    rows, psnr = result.rows(), "PSNR is higher when they are closer: 6 dB more is half the difference."
    if result.ssim is None:
        return rows, psnr
    for row, value in zip(rows, (result.difference.mean, result.difference.maximum), strict=False):
        row[1] = (
            f"{255 * value:.{1 if 255 * value >= 1 else 2}f} of 255" if 255 * value >= 0.01 else "under 0.01 of 255"
        )
    return rows, f"From black to white is 255. {psnr} SSIM is 1 for equal structure."


class Int8Compare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        kinds = [io.Image, io.Latent]
        return io.Schema(
            node_id="Int8Compare",
            display_name="INT8 Compare",
            category=CATEGORY,
            description="Measures how two images, videos or latents differ, and shows both beside the difference.",
            inputs=[
                io.MultiType.Input("reference", kinds, tooltip="The stock result: an image, frames or a latent."),
                io.MultiType.Input("candidate", kinds, tooltip="The result to judge, of the same kind and size."),
                io.Float.Input(
                    "amplify",
                    default=10.0,
                    min=1.0,
                    max=1000.0,
                    step=1.0,
                    optional=True,
                    tooltip="Brightens the difference in the picture. The figures do not change.",
                ),
            ],
            outputs=[
                io.Image.Output(display_name="picture", tooltip="Reference, candidate and difference, for each frame."),
                io.String.Output(display_name="text", tooltip="The figures as plain text."),
                io.Float.Output(display_name="mean", tooltip="Mean absolute difference."),
                io.Float.Output(display_name="max", tooltip="Largest absolute difference."),
                io.Float.Output(display_name="psnr", tooltip="In dB. Infinite for identical inputs."),
                io.Float.Output(display_name="ssim", tooltip="1 for identical images. Not a number for latents."),
                DifferenceLink.Output(display_name="difference", tooltip="For the verdict of INT8 Timing Report."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, reference: Any, candidate: Any, amplify: float = 10.0) -> io.NodeOutput:
        result = compare(reference, candidate, amplify)
        seen, (rows, key) = result.visibility, figures(result)
        preview = ui.PreviewImage(result.picture[result.worst][None], cls=cls).as_dict()
        may_show = seen in (Visibility.DETAILS, Visibility.PLAIN, Visibility.LATENTS)
        panel = {
            "title": seen.title,
            "meaning": f"{seen.meaning} {AS_GOOD}" if may_show else seen.meaning,
            "rows": rows,
            "key": key,
            "caption": result.caption,
            "image": preview["images"][0],
            "aspect": result.picture.shape[2] / 3 / result.picture.shape[1],
            "labels": ["Reference", "Candidate", f"Difference x{amplify:g}"],
        }
        return io.NodeOutput(
            result.picture,
            "\n".join([*map(": ".join, result.rows()), seen.sentence]),
            result.difference.mean,
            result.difference.maximum,
            result.difference.psnr,
            float("nan") if result.ssim is None else result.ssim,
            seen,
            ui={**preview, "int8_compare": [panel]},
        )
