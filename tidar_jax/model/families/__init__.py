"""Each family's Hugging Face config and tensor names. What all of them share is in `storage/hf_config.py`."""

from tidar_jax.model.families import gemma, llama, mistral, qwen

# An export whose config has to be written anew is of the first family that has its parts.
FAMILIES = {
    family.model_type: family()
    for family in (
        llama.Llama,
        qwen.Qwen2,
        qwen.Qwen3,
        mistral.Mistral,
        mistral.Ministral3,
        mistral.Mistral3,
        mistral.Nemotron,
        gemma.Gemma3,
        gemma.Gemma3Multimodal,
        gemma.Gemma4,
        gemma.Gemma4Multimodal,
        gemma.Gemma4Unified,
        gemma.Gemma4UnifiedMultimodal,
    )
}
