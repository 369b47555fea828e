"""Download the test model into HF_HOME."""

from huggingface_hub import snapshot_download

snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors", "*.txt"])
