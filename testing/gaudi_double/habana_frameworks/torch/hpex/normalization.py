from habana_frameworks.torch import _operators


class FusedRMSNorm:
    @staticmethod
    def apply(data_in, gamma, eps, use_stages=True, bwd_mode=0, fast_math=False, /):
        return _operators.rms_norm(data_in, gamma, eps)
