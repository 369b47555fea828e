"""The drafter: one EAGLE-3 layer, with the arithmetic and the weights' names of vLLM's `llama_eagle3`."""

import language
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy
from training import MOST_TOKENS, SHAPE, train
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding

STEPS = 450
LENGTH = 3
HIDDEN = SHAPE["hidden_size"]
CONFIG = LlamaConfig(
    num_hidden_layers=1,
    architectures=["Eagle3LlamaForCausalLM"],
    eagle_aux_hidden_state_layer_ids=[0, 1, 2],  # The target's embedding, and the output of both its layers.
    norm_before_residual=True,
    attn_implementation="sdpa",
    **SHAPE,
)


class Drafter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(CONFIG.vocab_size, HIDDEN)
        self.fc = nn.Linear(3 * HIDDEN, HIDDEN, bias=False)
        self.midlayer = LlamaDecoderLayer(CONFIG, 0)
        self.midlayer.hidden_norm = LlamaRMSNorm(HIDDEN)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * HIDDEN, HIDDEN, bias=False))
        self.norm = LlamaRMSNorm(HIDDEN)
        self.lm_head = nn.Linear(HIDDEN, CONFIG.vocab_size, bias=False)
        self.rotary = LlamaRotaryEmbedding(CONFIG)

    def forward(self, words, states):
        """Each word comes with the state of the position before it. Returns the next word's logits, and states."""
        layer = self.midlayer
        states = layer.hidden_norm(states)
        both = torch.cat([layer.input_layernorm(self.embed_tokens(words)), states], -1)
        positions = self.rotary(states, torch.arange(words.shape[1])[None])
        states = states + layer.self_attn(both, positions, None)[0]
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        return self.lm_head(self.norm(states)), states

    def drafts(self, target, texts):
        """For each position in a draft, the logits and the words wanted. Later ones build on the drafter's states."""
        states, wanted = self.fc(_states(target, texts)), language.drafters_guesses(texts)
        for ahead in range(1, LENGTH + 1):
            logits, states = self(texts[:, ahead:], states[:, :-1])
            yield logits.flatten(0, 1), wanted[:, ahead:].flatten()


def _states(target, texts):
    found = [target.model.embed_tokens(texts)]
    positions = target.model.rotary_emb(found[0], torch.arange(texts.shape[1])[None])
    for layer in target.model.layers:
        found.append(layer(found[-1], position_embeddings=positions))
    return torch.cat(found, -1)


def trained(target):
    model = Drafter()

    def loss_of(count, length):
        return sum(cross_entropy(*each) for each in model.drafts(target, language.random_texts(count, length)))

    train(model, loss_of, STEPS)
    return model


def error_rate(model, target):
    drafts = model.drafts(target, language.random_texts(16, MOST_TOKENS))
    return max((logits.argmax(-1) != wanted).float().mean().item() for logits, wanted in drafts)


def save(model, folder):
    CONFIG.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
