from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tgi_router.model_routes import template_tokens
from tgi_text.tokenizer import TextTokenizer


def test_a_start_token_that_template_and_tokenizer_both_add_shows_once():
    backend = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2}))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    tokenizer = TextTokenizer(backend.to_str())
    assert tokenizer.encode("<s>a") == [0, 0, 2, 1]
    assert [token.id for token in template_tokens(tokenizer, "<s>a")] == [0, 2]
