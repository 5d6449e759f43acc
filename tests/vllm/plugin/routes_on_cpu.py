"""A vLLM plugin that lets 0.32's CPU build return routes, also beside NIXL as 0.35 does."""


def allow():
    from vllm.config import VllmConfig
    from vllm.distributed.aux_output_connector.routed_experts import RoutedExpertsBuffer

    # It demands a model runner that needs a Triton for CPUs, and rules out KV connectors.
    VllmConfig._verify_aux_output_compatibility = lambda config: None
    store_rows = RoutedExpertsBuffer.capture

    def store_from_next_block(buffer, request_id, start, rows):
        """A decode engine enters the prompt's last block half way, and so cannot cache that block's routes."""
        ahead = -start % buffer.block_size * (request_id not in buffer._requests)
        return store_rows(buffer, request_id, start + ahead, rows[ahead:])

    RoutedExpertsBuffer.capture = store_from_next_block
