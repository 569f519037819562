from typing import Any

from comfy_api.latest import io, ui

from .comparison.compare import compare
from .host import CATEGORY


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
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, reference: Any, candidate: Any, amplify: float = 10.0) -> io.NodeOutput:
        result = compare(reference, candidate, amplify)
        rows, frames, worst = result.rows(), len(result.picture), result.worst_frame()
        caption = ""
        if not result.frame_differences[worst]:
            caption = "The pictures are identical, and the audio differs." if result.difference.maximum else ""
        elif frames > 1:
            caption = f"The frame that differs most ({worst + 1} of {frames})"
        preview = ui.PreviewImage(result.picture[worst : worst + 1], cls=cls).as_dict()
        panel = {
            "title": "Difference" if result.difference.maximum else "Identical",
            "rows": rows,
            "caption": caption,
            "image": preview["images"][0],
            "aspect": result.picture.shape[2] / 3 / result.picture.shape[1],
            "labels": ["Reference", "Candidate", f"Difference x{amplify:g}"],
        }
        return io.NodeOutput(
            result.picture,
            "\n".join(": ".join(row) for row in rows),
            result.difference.mean,
            result.difference.maximum,
            result.difference.psnr,
            float("nan") if result.ssim is None else result.ssim,
            ui={**preview, "int8_compare": [panel]},
        )
