"""The one model that the tests download."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
