"""Give Chinese BERT a dictionary, and train it a step. It needs transformers."""

import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lattice_attn
import mgt

name = sys.argv[1] if len(sys.argv) > 1 else "google-bert/bert-base-chinese"
model = lattice_attn.convert(AutoModelForSequenceClassification.from_pretrained(name))
words = ["咳嗽", "支气管", "气管炎", "支气管炎"]  # or mgt.read_lexicon("my_words.txt")
collate = mgt.LatticeCollator(AutoTokenizer.from_pretrained(name), words)

batch = collate([{"text": "得了支气管炎，总咳嗽", "label": 1}, {"text": "发票怎么开", "label": 0}])
optimiser = torch.optim.AdamW(model.train().parameters(), lr=2e-5)
model(**batch).loss.backward()
optimiser.step()
print(batch["layout"], f"with {int((batch['input_ids'] < 0).sum())} words")
