"""Real checkpoints, and transformers' own answers on them, unpadded and in float32."""

import functools
import json
from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"

TEXT = (
    "The port town woke slowly. Fishermen mended nets on the quay, a baker carried 48 loaves uphill, and "
    "the teacher, who had lost her keys again, climbed in through the window. By noon the fog had gone; "
    "tourists asked about the lighthouse, built in 1871 from stone that came by barge. Nobody agreed on who "
    "first lit the lamp. One story names a widow, another a retired captain with a parrot and heavy debts. "
    "In winter the ferry runs twice a week, if it can, and brings coffee, diesel, letters and gossip. "
    "Children learn to row before they can spell. The museum keeps a whale's jaw, three clocks, a map of the "
    "wrecks along the coast, and a guest book that is mostly complaints about the stairs. When evening comes "
    "the boats return one by one, the gulls grow loud, and somebody always starts to tune a fiddle."
)


class Reference:
    def __init__(self, model_id, **options):
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(model_id, **options).float().eval()
        self._model_id = model_id
        self._answers = {}

    @functools.cached_property
    def tokenizer(self):
        """The tokenizer loads on first use, since it takes longer to load than a small model."""
        import transformers

        return transformers.AutoTokenizer.from_pretrained(self._model_id)

    def prompt_ids(self, length, skip=0):
        """`length` tokens of prose. Prompts with different `skip` share no prefix."""
        ids = self.tokenizer.encode(TEXT, add_special_tokens=False)
        return [ids[(skip + index) % len(ids)] for index in range(length)]

    def greedy(self, prompt_ids, new_tokens, **options):
        """Stops after the end token."""
        import torch

        key = (tuple(prompt_ids), new_tokens, repr(options))
        if key not in self._answers:
            ids = torch.tensor([list(prompt_ids)])
            output = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=new_tokens,
                pad_token_id=0,
                **options,
            )
            self._answers[key] = output[0, len(prompt_ids) :].tolist()
        return self._answers[key]

    def distributions(self, ids):
        """Log-probabilities of the token after each of `ids`."""
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([list(ids)])).logits[0].log_softmax(-1)

    def logprobs(self, ids):
        """Of each token but the first."""
        table = self.distributions(ids)
        return [table[index, token].item() for index, token in enumerate(ids[1:])]

    def greedy_choices(self, prompt_ids, answer_ids):
        """The likeliest token at each place of the answer, from one pass. Equal to it if it is greedy."""
        table = self.distributions([*prompt_ids, *answer_ids[:-1]])
        return table[len(prompt_ids) - 1 :].argmax(-1).tolist()


reference = functools.cache(Reference)


def model_copy(model_id, folder, edits=None):
    """A local copy, with `edits` as {JSON file: {key: value}}. Unedited files are links."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    source = Path(snapshot_download(model_id, allow_patterns=patterns, ignore_patterns=["*/*"]))
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.name in (edits or {}):
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | edits[path.name]))
        elif path.is_file():
            (folder / path.name).symlink_to(path.resolve())
    return str(folder)
