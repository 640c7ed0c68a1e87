"""Each scorer written straight from its definition: whole distributions, dictionaries, no care for speed.

Each takes the model's distributions p [N, V] and the tokens, and returns its own distributions [N, V].
"""

import collections
import math
import string

import numpy as np

BOS = 1


def normalised(weights):
    return weights / weights.sum(-1, keepdims=True)


def words_of(prefix, spellings):
    """The finished words of the prefix's last document, and the tokens of its open word."""
    words = [[]]
    for token in prefix:
        if token == BOS:
            words = [[]]
        elif spellings[token].startswith(b" "):
            words.append([token])
        else:
            words[-1].append(token)
    texts = [b"".join(spellings[token] for token in word).decode().replace("\ue001", "") for word in words[:-1]]
    return [word for text in texts if (word := text.lower().strip(" " + string.punctuation))], tuple(words[-1])


def hints(tokens, spellings, score):
    """For each target, a token and its boost."""
    followers, leaders = collections.defaultdict(collections.Counter), {}
    for position in range(1, len(tokens)):
        prefix, sources = tokens[:position], []
        if position >= score.token_order - 1:
            sources.append((("tokens", *prefix[1 - score.token_order :]), score.token_threshold, score.token_boost))
        finished, open_word = words_of(prefix, spellings) if spellings else ([], ())
        if open_word:
            last_words = tuple(finished[::-1][: score.word_order - 2])
            sources.append((("within", open_word), score.within_tau, score.within_boost))
            sources.append((("word", last_words, open_word), score.word_tau, score.word_boost))
        offers = []
        for context, threshold, boost in sources:
            counts, target = followers[context], tokens[position]
            if boost and counts and (share := counts[leaders[context]] / counts.total()) >= threshold:
                offers.append((share * boost - math.log(1 + share * math.expm1(boost)), leaders[context], boost))
            counts[target] += 1
            if counts[target] > counts[leaders.setdefault(context, target)]:
                leaders[context] = target
        _, hint, boost = max(offers, key=lambda offer: round(offer[0], 12), default=(0, 0, 0))
        yield hint, boost + score.agree_add_boost * (sum(offer[1] == hint for offer in offers) > 1)


def tilt_and_hedge(p, tokens, spellings, score):
    tilt, hedge = [], []
    for i, (hint, boost) in enumerate(hints(tokens, spellings, score)):
        if tokens[i] == BOS:
            start, summed_loss = i, np.zeros(5)
        if (i - start) % score.ttt_chunk_size == 0:
            weights = normalised(np.exp(-0.35 * (summed_loss - summed_loss.min())))
        experts = normalised(p[i] * np.exp(boost * np.outer([0.5, 0.75, 1, 1.25, 1.5], np.arange(len(p[i])) == hint)))
        tilt.append(experts[2])
        hedge.append(weights @ experts)
        summed_loss -= np.log(experts[:, tokens[i + 1]])
    return np.array(tilt), np.array(hedge)


def cache(p, tokens, score):
    mixed, log_weights, recent = [], np.zeros(2), []
    for i, model in enumerate(p):
        mix = model
        for order in range(score.ngram_min_order, min(score.ngram_order, i + 2) + 1):
            context = tokens[i + 2 - order : i + 1]
            followers = [tokens[j + 1] for j in range(order - 2, i) if tokens[j + 2 - order : j + 1] == context]
            if len(followers) >= 2:
                doubt = 2 * (-model @ np.log(model) - 3 + 0.25 * (order - score.ngram_min_order))
                alpha = 0.05 + 0.55 / (1 + math.exp(-doubt)) if score.ngram_entropy else score.ngram_alpha
                mix = (1 - alpha) * model + alpha * np.bincount(followers, minlength=len(model)) / len(followers)
        experts = np.array([model, mix])
        mixed.append(normalised(np.exp(log_weights)) @ experts if score.hedge_enabled else mix)
        recent.append(np.log(experts[:, tokens[i + 1]]))
        if len(recent) == 64:
            log_weights, recent = log_weights + score.hedge_beta * np.mean(recent, 0), []
            log_weights = np.maximum(log_weights - log_weights.max(), -20)
    return np.array(mixed)


def method_d(counted, history, order):
    """The chances of the byte after `history`, from the counts in `counted`, with exclusion."""
    chances, escape = {}, 1.0
    for length in range(min(order, len(history)), -1, -1):
        context = history[len(history) - length :]
        seen = [counted[at] for at in range(length, len(counted)) if counted[at - length : at] == context]
        counts = collections.Counter(byte for byte in seen if byte not in chances)
        if counts:
            chances |= {byte: escape * (2 * count - 1) / (2 * counts.total()) for byte, count in counts.items()}
            escape *= len(counts) / (2 * counts.total())
    return np.array([chances.get(byte, escape / (256 - len(chances))) for byte in range(256)])


def ppm(p, tokens, spellings, score):
    def through(node, model, text):
        """The distribution over the tokens whose spelling starts with `node`."""
        under = np.array([spelling.startswith(node) for spelling in spellings])
        here = np.array([spelling == node for spelling in spellings])
        result = model * here / model[under].sum()
        children = sorted({s[len(node)] for s in spellings if s.startswith(node) and s != node})
        if children:
            masses = np.array([model[[s.startswith(node + bytes([c])) for s in spellings]].sum() for c in children])
            chances = method_d(text, text + node, score.ppm_order)
            weight = score.ppm_lambda_lo if chances.max() >= score.ppm_conf_threshold else score.ppm_lambda_hi
            shares = weight * normalised(masses) + (1 - weight) * normalised(chances[children])
            for child, share in zip(children, shares, strict=True):
                result += masses.sum() / model[under].sum() * share * through(node + bytes([child]), model, text)
        return result

    texts = (b"".join(spellings[token] for token in tokens[: i + 1]) for i in range(len(p)))
    return np.array([through(b"", model, text) for model, text in zip(p, texts, strict=True)])
