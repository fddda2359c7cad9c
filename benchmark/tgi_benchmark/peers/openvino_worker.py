"""The OpenVINO worker process, which answers each JSON line on stdin with one on stdout.

It runs in OpenVINO's environment, so it imports nothing from this project.
"""

import json
import sys
import time


def main(weights: str, threads: str) -> None:
    import openvino_genai as genai

    scheduling = genai.SchedulerConfig()
    scheduling.cache_size, scheduling.enable_prefix_caching = 2, True
    scheduling.max_num_batched_tokens = 512
    pipeline = genai.ContinuousBatchingPipeline(
        weights, scheduling, "CPU", {"INFERENCE_NUM_THREADS": int(threads)}
    )
    tokenizer = pipeline.get_tokenizer()
    print(json.dumps(genai.__version__), flush=True)
    for line in sys.stdin:
        prompts, new_tokens = json.loads(line)
        options = genai.GenerationConfig(
            max_new_tokens=new_tokens, ignore_eos=True, apply_chat_template=False
        )
        started = time.perf_counter()
        inputs = [tokenizer.encode(prompt).input_ids for prompt in prompts]
        ids = [result.m_generation_ids[0] for result in pipeline.generate(inputs, [options] * len(prompts))]
        answers = [tokenizer.decode(each) for each in ids]
        print(json.dumps([time.perf_counter() - started, list(map(len, ids)), answers]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
