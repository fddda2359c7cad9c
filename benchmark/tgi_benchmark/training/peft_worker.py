"""A process that trains with PEFT until it is stopped. It appends one byte to a file after each step."""

import sys
from pathlib import Path

import torch
import transformers


def main(model_id: str, rank: str, tokens: str, targets: str, steps_file: str) -> None:
    import peft

    # Use float32, as tgi-hpu does, because torch's 16-bit kernels are slower on most CPUs.
    base = transformers.AutoModelForCausalLM.from_pretrained(model_id).float()
    model = peft.get_peft_model(base, peft.LoraConfig(r=int(rank), target_modules=targets.split(",")))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 3e-4)
    with Path(steps_file).open("ab", buffering=0) as steps:
        while True:
            token_ids = torch.randint(base.config.vocab_size, (1, int(tokens)))
            model(input_ids=token_ids, labels=token_ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            steps.write(b".")


if __name__ == "__main__":
    main(*sys.argv[1:])
