"""What SGLang, vLLM, TensorRT-LLM and Megatron-LM ask of a communication library, given their launch lines."""
