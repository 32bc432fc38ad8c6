"""A Transformer (Vaswani et al. 2017) from German to English, selected on BLEU, with and without PBT.

The pairs come from Frank Richter's Ding dictionary (GPL 2 or later), which is Debian's package trans-de-en.
Its example sentences alone are too few to learn their vocabulary, so training also uses its words and
phrases. Text is lowercased, and tokenized with a BPE vocabulary that both languages share.
"""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sacrebleu
import tokenizers
import torch
from experiment import System, compare_methods, create_parser, seed_torch
from torch import nn
from torch.nn import functional

import fastopt.torch
from fastopt import tune

DICTIONARY_PATH = Path("/usr/share/trans/de-en")
MAX_WORDS, MAX_TOKENS, VOCABULARY_SIZE = 16, 32, 3000
MODEL_SIZE, HEAD_COUNT, LAYER_COUNT, BATCH_SIZE = 64, 4, 1, 64
PAD_ID, START_ID, END_ID = range(3)
HELD_OUT_FRACTION = 0.05  # Of the entries that have sentences, for validation and again for the test.
SENTENCE_REPEATS = 7  # Per epoch, since phrases outnumber sentences.
ANNOTATION_PATTERN = re.compile(r"\s*(\{.*?\}|\[.*?\]|\(.*?\)|<.*?>)")
SENTENCE_PATTERN = re.compile(r"[A-ZÄÖÜ][^/…]* [^/…]*[.?!]")
WORD_PATTERN = re.compile(r"\w+")


class Entry(NamedTuple):
    """The `(german, english)` pairs of one line of the dictionary."""

    sentences: list
    phrases: list


def parse_variants(text):
    """Return the semicolon-separated variants in `text`, without their annotations."""
    return [variant.strip() for variant in ANNOTATION_PATTERN.sub("", text).split(";")]


def read_entries(path):
    """Parse lines of the form `German | German :: English | English`.

    No sentence occurs in two entries, or also as a phrase, so that none can leak into the test split.
    """
    entries, seen_sentences = [], set()
    for line in path.read_text("utf-8").replace("’", "'").splitlines():
        if line.startswith("#") or line.count(" :: ") != 1:
            continue
        entries.append(entry := Entry([], []))
        for pair in zip(*(side.split(" | ") for side in line.split(" :: ")), strict=False):
            german_variants, (english, *_) = map(parse_variants, pair)
            if not SENTENCE_PATTERN.fullmatch(english):
                entry.phrases.append((german_variants[0].lower(), english.lower()))
                continue
            texts = [text.lower() for text in (english, *german_variants) if SENTENCE_PATTERN.fullmatch(text)]
            if len(english.split()) <= MAX_WORDS and seen_sentences.isdisjoint(texts):
                seen_sentences.update(texts)
                entry.sentences.extend((german, texts[0]) for german in texts[1:])
    for entry in entries:
        entry.phrases[:] = [pair for pair in entry.phrases if all(pair) and seen_sentences.isdisjoint(pair)]
    return entries


def split_entries(entries):
    """Return the training phrases, and the training, validation and test sentences.

    The pairs of one entry are similar, so entries are held out whole.
    """
    candidates = [index for index, entry in enumerate(entries) if entry.sentences]
    held_out_count = int(HELD_OUT_FRACTION * len(candidates))
    if not held_out_count:
        raise ValueError(
            f"only {len(candidates)} entries have sentences, but {1 / HELD_OUT_FRACTION:.0f} are required"
        )
    held_out_indices = np.random.default_rng(0).choice(candidates, (2, held_out_count), replace=False)
    train_indices = np.setdiff1d(range(len(entries)), held_out_indices)
    sentence_splits = [
        [pair for index in indices for pair in entries[index].sentences]
        for indices in (train_indices, *held_out_indices)
    ]
    return [pair for index in train_indices for pair in entries[index].phrases], *sentence_splits


def filter_rare_phrases(phrases, sentences):
    """Keep the phrases with at most one word that is in no sentence, which drops most technical terms."""
    known_words = {word for pair in sentences for word in WORD_PATTERN.findall(" ".join(pair))}
    return [
        pair
        for pair in phrases
        if sum(word not in known_words for word in WORD_PATTERN.findall(" ".join(pair))) <= 1
    ]


def train_tokenizer(pairs):
    tokenizer, pre_tokenizers = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
    )
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE, special_tokens=["<pad>", "<start>", "<end>"], show_progress=False
    )
    tokenizer.train_from_iterator([text for pair in pairs for text in pair], trainer)
    return tokenizer


def pad_sequences(sequences):
    """Return lists of token ids as one tensor of shape `(batch, max_length)`."""
    tensors = list(map(torch.tensor, sequences))
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=PAD_ID)


class Attention(nn.Module):
    """Multi-head attention after a layer normalization."""

    def __init__(self):
        super().__init__()
        self.norm, self.output = nn.LayerNorm(MODEL_SIZE), nn.Linear(MODEL_SIZE, MODEL_SIZE)
        self.query, self.key_value = nn.Linear(MODEL_SIZE, MODEL_SIZE), nn.Linear(MODEL_SIZE, 2 * MODEL_SIZE)

    def forward(self, x, memory, mask, dropout):
        """Attend to `memory`, or to `x` if that is None, at the positions where `mask` is True."""
        x = self.norm(x)
        projections = self.query(x), *self.key_value(x if memory is None else memory).chunk(2, -1)
        heads = (projection.unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2) for projection in projections)
        attended = functional.scaled_dot_product_attention(*heads, mask, dropout)
        return self.output(attended.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """Residual attention blocks, one in the encoder and two in the decoder, and a feed-forward block."""

    def __init__(self, attention_count):
        super().__init__()
        self.attentions = nn.ModuleList(Attention() for _ in range(attention_count))
        self.up_projection = nn.Sequential(
            nn.LayerNorm(MODEL_SIZE), nn.Linear(MODEL_SIZE, 2 * MODEL_SIZE), nn.ReLU()
        )
        self.down_projection = nn.Linear(2 * MODEL_SIZE, MODEL_SIZE)

    def forward(self, x, contexts, dropouts):
        """Transform `x`. `contexts` has a `(memory, mask)` for each attention block."""
        attention_dropout, layer_dropout, relu_dropout = dropouts
        for attention, (memory, mask) in zip(self.attentions, contexts, strict=True):
            x = x + functional.dropout(attention(x, memory, mask, attention_dropout), layer_dropout)
        hidden = functional.dropout(self.up_projection(x), relu_dropout)
        return x + functional.dropout(self.down_projection(hidden), layer_dropout)


class Transformer(nn.Module):
    """An encoder-decoder whose source, target and output embeddings are tied."""

    def __init__(self, vocabulary_size):
        super().__init__()
        self.token_embeddings = nn.Parameter(torch.randn(vocabulary_size, MODEL_SIZE) / MODEL_SIZE**0.5)
        self.position_embeddings = nn.Parameter(torch.randn(MAX_TOKENS, MODEL_SIZE) / MODEL_SIZE**0.5)
        self.encoder = nn.ModuleList(Layer(1) for _ in range(LAYER_COUNT))
        self.decoder = nn.ModuleList(Layer(2) for _ in range(LAYER_COUNT))

    def _run_layers(self, layers, tokens, contexts, dropouts):
        x = functional.embedding(tokens, self.token_embeddings) + self.position_embeddings[: tokens.shape[1]]
        x = x * MODEL_SIZE**0.5
        for layer in layers:
            x = layer(x, contexts, dropouts)
        return functional.layer_norm(x, [MODEL_SIZE])

    def encode(self, source, dropouts=(0, 0, 0)):
        """Return the encoder's output and its padding mask."""
        padding_mask = (source != PAD_ID)[:, None, None]
        return self._run_layers(self.encoder, source, [(None, padding_mask)], dropouts), padding_mask

    def decode(self, target, encoded, dropouts=(0, 0, 0)):
        causal_mask = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool).tril()
        return self._run_layers(self.decoder, target, [(None, causal_mask), encoded], dropouts)

    def compute_loss(self, source, target, dropouts):
        hidden = self.decode(target[:, :-1], self.encode(source, dropouts), dropouts)
        is_token = target[:, 1:] != PAD_ID
        return functional.cross_entropy(hidden[is_token] @ self.token_embeddings.T, target[:, 1:][is_token])

    @torch.no_grad()
    def translate(self, source):
        """Decode greedily, and drop each sentence from the batch once it has ended."""
        encoded, active_indices = self.encode(source), torch.arange(len(source))
        target = torch.full((len(source), MAX_TOKENS), PAD_ID)
        target[:, 0] = START_ID
        for length in range(1, MAX_TOKENS):
            hidden = self.decode(
                target[active_indices, :length], [tensor[active_indices] for tensor in encoded]
            )
            target[active_indices, length] = (hidden[:, -1] @ self.token_embeddings.T).argmax(-1)
            active_indices = active_indices[target[active_indices, length] != END_ID]
            if not len(active_indices):
                break
        return target


def compute_bleu(translations, pairs):
    return sacrebleu.corpus_bleu(translations, [[english for _, english in pairs]]).score


class Translation(System):
    """The state is `(model, optimizer)`."""

    name, score_name = "translation", "BLEU"
    space = {
        "lr": tune.loguniform(1e-3, 3e-2),
        "attention_dropout": tune.loguniform(0.003, 0.3),
        "layer_dropout": tune.loguniform(0.003, 0.3),
        "relu_dropout": tune.loguniform(0.003, 0.3),
    }
    pbt_options = {"race": None}  # BLEU is deterministic, so repeating it adds nothing.

    def __init__(self, entries, steps_per_round):
        phrases, sentences, self.validation_pairs, self.test_pairs = split_entries(entries)
        phrases = filter_rare_phrases(phrases, sentences)
        self.steps_per_round = steps_per_round
        self.tokenizer = train_tokenizer(SENTENCE_REPEATS * sentences + phrases)
        sentence_batches = self._create_batches(sentences, BATCH_SIZE)
        self.batches = SENTENCE_REPEATS * sentence_batches + self._create_batches(phrases, 2 * BATCH_SIZE)

    def _create_batches(self, pairs, batch_size):
        """Return `(source, target)` tensors. Shuffled pairs are sorted by length, to minimize padding."""
        order = np.random.default_rng(0).permutation(len(pairs))
        token_pairs = [tuple(map(self.tokenize, pairs[index])) for index in order]
        token_pairs.sort(key=lambda pair: max(map(len, pair)))
        batches = itertools.batched(token_pairs, batch_size, strict=False)
        return tuple(tuple(map(pad_sequences, zip(*batch, strict=True))) for batch in batches)

    def tokenize(self, text):
        return [START_ID, *self.tokenizer.encode(text).ids[: MAX_TOKENS - 2], END_ID]

    def init(self, config, rng):
        seed_torch(rng)
        model = Transformer(self.tokenizer.get_vocab_size())
        # The paper uses Adam, which needs more steps.
        return model, fastopt.torch.SOAP(model.parameters(), max_precond_dim=4 * MODEL_SIZE, clip_norm=1.0)

    def train(self, state, config, rng):
        model, optimizer = state
        seed_torch(rng)
        optimizer.param_groups[0]["lr"] = config["lr"]
        dropouts = config["attention_dropout"], config["layer_dropout"], config["relu_dropout"]
        for batch_index in np.resize(rng.permutation(len(self.batches)), self.steps_per_round):
            model.compute_loss(*self.batches[batch_index], dropouts).backward()
            optimizer.step()
            optimizer.zero_grad()
        return state, None

    def translate(self, state, pairs):
        target = state[0].translate(pad_sequences(self.tokenize(german) for german, _ in pairs))
        return [self.tokenizer.decode(token_ids) for token_ids in target.tolist()]

    def evaluate(self, state, config, rng):
        return compute_bleu(self.translate(state, self.validation_pairs), self.validation_pairs)

    def test(self, state, config):
        return compute_bleu(self.translate(state, self.test_pairs), self.test_pairs)

    def compute_baselines(self):
        return {
            "Copy of the source": compute_bleu([german for german, _ in self.test_pairs], self.test_pairs)
        }

    def save_samples(self, state, path_stem):
        pairs = self.test_pairs[:50]
        blocks = [
            f"source:    {german}\nreference: {english}\nmodel:     {translation}\n"
            for (german, english), translation in zip(pairs, self.translate(state, pairs), strict=True)
        ]
        path_stem.with_suffix(".txt").write_text("\n".join(blocks), "utf-8")


def main(argv=None):
    parser = create_parser(__doc__, population=4, paper_population=32, rounds=20, steps=200)
    parser.add_argument(
        "--data", type=Path, default=DICTIONARY_PATH, help="a dictionary in Ding's format (%(default)s)"
    )
    args = parser.parse_args(argv)
    try:
        system = Translation(read_entries(args.data), args.steps)
    except (OSError, ValueError) as error:
        parser.error(f"{error}. Install Debian's trans-de-en, or pass Ding's dictionary as --data.")
    return compare_methods(system, args)


if __name__ == "__main__":
    main()
