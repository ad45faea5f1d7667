"""A node for ComfyUI. Install crwkv_sr in ComfyUI's environment, and copy this file into its `custom_nodes`."""

from typing import Any

import comfy.model_management
import comfy.utils
from torch import Tensor

import crwkv_sr
from crwkv_sr.checkpoints.bundled import BUNDLED


class Restore:
    CATEGORY, FUNCTION, RETURN_TYPES = "image/upscaling", "restore", ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        scale = {"default": 0, "min": 0, "max": 16, "step": 0.05, "tooltip": "Any factor; 0 is the model's own."}
        strength = {"default": 1, "min": 0, "max": 1, "step": 0.05, "tooltip": "0 is plain resizing."}
        inputs = {"image": ("IMAGE",), "model": (list(BUNDLED),)}
        return {"required": inputs | {"scale": ("FLOAT", scale), "strength": ("FLOAT", strength)}}

    def restore(self, image: Tensor, model: str, scale: float, strength: float) -> tuple[Tensor]:
        """ComfyUI's images are [B, H, W, C] in 0..1. Its progress bar is also how a run is cancelled."""
        result = crwkv_sr.restore(
            model,
            image.movedim(-1, 1),
            scale=scale or None,
            strength=strength,
            value_range=(0, 1),
            device=comfy.model_management.get_torch_device(),
            progress=comfy.utils.ProgressBar(1).update_absolute,
        )
        return (result.movedim(1, -1).to(comfy.model_management.intermediate_device()),)


NODE_CLASS_MAPPINGS = {"CrwkvSrRestore": Restore}
NODE_DISPLAY_NAME_MAPPINGS = {"CrwkvSrRestore": "Restore (crwkv_sr)"}
