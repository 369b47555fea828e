"""The target: a two-layer Llama."""

import language
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from training import MOST_TOKENS, SHAPE, train
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

STEPS = 600


def trained():
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, initializer_range=0.08, **SHAPE))

    def loss_of(count, length):
        # Random words, so that it follows the rules after any prompt.
        texts = language.random_words(count, length)
        return cross_entropy(model(texts).logits.flatten(0, 1), language.next_word_chances(texts).flatten(0, 1))

    train(model, loss_of, STEPS)
    return model


def error_rate(model):
    texts = language.random_texts(16, MOST_TOKENS)
    return (model(texts).logits.argmax(-1) != language.next_word_chances(texts).argmax(-1)).float().mean().item()


def save(model, folder):
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(language.VOCABULARY)}, language.UNKNOWN))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, unk_token=language.UNKNOWN, eos_token=language.END)
    tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    tokenizer.save_pretrained(folder)
