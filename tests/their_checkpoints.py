"""Checkpoints as llm-compressor leaves them: observed by min-max, and saved by its library."""

import tiny
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM

INPUT_PEAK = torch.tensor([9.7])


def write(source, folder, preset):
    model = AutoModelForCausalLM.from_pretrained(source)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tiny.save(model, folder)
    compressor.update_config(folder)
    return folder


def observe(module):
    scheme, weight, divisor = module.quantization_scheme, module.weight, None
    if hasattr(module, "weight_global_scale"):
        divisor = module.weight_global_scale.copy_(generate_gparam(*weight.aminmax()))
        module.input_global_scale.copy_(generate_gparam(-INPUT_PEAK, INPUT_PEAK))
    if hasattr(module, "input_scale"):
        scale, _ = calculate_qparams(-INPUT_PEAK, INPUT_PEAK, scheme.input_activations)
        module.input_scale.copy_(scale)
    rows, groups = (*module.weight_scale.shape, 1)[:2]
    height = (scheme.weights.block_structure or [len(weight) // rows])[0]
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % height))
    peaks = padded.view(rows, height, groups, -1).abs().amax((1, 3))
    scale, _ = calculate_qparams(-peaks, peaks, scheme.weights, divisor)
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
