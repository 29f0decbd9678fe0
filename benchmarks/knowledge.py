"""The document index: its quality, its speed beside LangChain and LlamaIndex on Chroma, and its growth.

    .venv/bin/python benchmarks/knowledge.py SCIFACT [quality] [peers] [scale] [memory]

SCIFACT is a folder with BEIR's corpus.jsonl, queries.jsonl and qrels-test.tsv. The first run embeds it, which takes
some minutes, and keeps the vectors in Perdure's cache. After that every framework looks them up, so no figure holds
the embedding model's time. `peers` installs them in benchmarks/.venv-knowledge.
"""

import asyncio
import itertools
import json
import math
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
import venv
import zlib
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean, median, quantiles

import numpy as np
from run import HERE, number, print_table

from perdure import cache_directory
from perdure.knowledge import Chunking, Document, Knowledge, embedders
from perdure.knowledge.chunking import Part

os.environ |= {"ANONYMIZED_TELEMETRY": "False", "ORT_DISABLE_TELEMETRY": "1", "LANGSMITH_TRACING": "false"}
PEERS = HERE / ".venv-knowledge"
PINS = """chromadb==1.5.9 langchain-chroma==1.1.0 langchain-classic==1.1.0 langchain-community==0.4.2 rank-bm25==0.2.2
    llama-index-core==0.14.26 llama-index-vector-stores-chroma==0.6.0"""
FRAMEWORKS = "perdure hybrid", "langchain hybrid", "perdure vectors", "langchain vectors", "llamaindex vectors"
LARGE = 100_000


class SciFact:
    """The data set, and an embedder that gives the default model's vectors for its chunks and queries."""

    name = "looked up"

    def __init__(self, folder):
        def lines(name):
            return Path(folder, name).read_text().splitlines()

        papers = map(json.loads, lines("corpus.jsonl"))
        self.documents = [Document(f"{paper['title']}\n\n{paper['text']}", paper["_id"]) for paper in papers]
        self.chunks = [(d.source, chunk.searched) for d in self.documents for chunk in Chunking().split([Part(d.text)])]
        asked = {query["_id"]: query["text"] for query in map(json.loads, lines("queries.jsonl"))}
        self.relevant = defaultdict(set)
        for query, paper, _ in map(str.split, lines("qrels-test.tsv")[1:]):
            self.relevant[asked[query]].add(paper)
        texts = [*(text for _, text in self.chunks), *self.relevant]
        kept = cache_directory() / f"scifact-{zlib.crc32(''.join([embedders.DEFAULT_MODEL, *texts]).encode()):x}.npy"
        if not kept.exists():
            print(f"Embedding {len(texts):,} texts, once.", file=sys.stderr)
            np.save(kept, asyncio.run(embedders.embed(embedders.resolve("local:"), texts)))
        self.matrix = np.load(kept)
        self.vectors = dict(zip(texts, self.matrix, strict=True))

    async def embed(self, texts, *, query):
        return [self.vectors[text] if text in self.vectors else self._blend(text) for text in texts]

    def _blend(self, text):
        first, second = divmod(zlib.crc32(text.encode()), len(self.matrix))
        return self.matrix[first % len(self.matrix)] + self.matrix[second]

    def invented(self, count):
        """Texts of about 1,000 characters, made of its sentences, so that words are as common as they really are."""
        sentences, chance = [s for d in self.documents for s in d.text.split(". ") if len(s) < 300], random.Random(0)
        return (". ".join(chance.choices(sentences, k=6)) for _ in range(count))

    def ndcg(self, rankings):
        def gain(ranks):
            return sum(1 / math.log2(rank + 2) for rank in ranks if rank < 10)

        return mean(
            gain(rank for rank, source in enumerate(dict.fromkeys(ranking)) if source in wanted)
            / gain(range(len(wanted)))
            for ranking, wanted in zip(rankings, self.relevant.values(), strict=True)
        )


def scratch():
    # Not the system's temporary folder, which may be in memory, where a commit costs nothing.
    return tempfile.TemporaryDirectory(prefix=".venv-data-", dir=HERE)


@contextmanager
def databases():
    sys.path.append(str(HERE.parent))
    from tests.services import PostgresWithVectors

    with scratch() as folder, PostgresWithVectors(fsync=True) as server:
        yield {"SQLite": f"sqlite:///{folder}/index.db", "PostgreSQL with pgvector": server.create_database()}


async def timed(call, arguments):
    """The results, and the wall and CPU milliseconds of each call."""
    results, wall, cpu = [], [], []
    for argument in arguments:
        began, used = time.perf_counter(), time.process_time()
        result = call(argument)
        results.append(await result if asyncio.iscoroutine(result) else result)
        wall.append((time.perf_counter() - began) * 1000)
        cpu.append((time.process_time() - used) * 1000)
    return results, wall, cpu


async def quality(data):
    table = [["nDCG@10", "default", "keywords alone", "vectors alone", "share of the exact nearest ten"]]
    with databases() as urls:
        for name, url in urls.items():
            table.append([name])
            for settings in {}, {"keyword_weight": 1}, {"keyword_weight": 0}:
                async with Knowledge(url, embedder=data, **settings) as knowledge:
                    await knowledge.add_many(data.documents)
                    found = [await knowledge.search(query, top_k=10) for query in data.relevant]
                    table[-1].append(f"{data.ndcg([[hit.source for hit in hits] for hits in found]):.3f}")
            exact = (np.sort(data.matrix[: len(data.chunks)] @ data.vectors[query])[-10] for query in data.relevant)
            pairs = zip(found, exact, strict=True)
            table[-1].append(f"{mean(bool(hit.score > tenth - 2e-4) for hits, tenth in pairs for hit in hits):.3f}")
    print_table(table)


def perdure(data, folder, *, hybrid):
    knowledge = Knowledge(f"sqlite:///{folder}/index.db", embedder=data, keyword_weight=0.5 if hybrid else 0)

    async def search(query):
        return [hit.source for hit in await knowledge.search(query, top_k=10)]

    return lambda _: knowledge.add_many(data.documents), search


def chroma_client(folder):
    import chromadb

    return chromadb.PersistentClient(folder, chromadb.Settings(anonymized_telemetry=False))


def words(text):
    return re.findall(r"\w+", text.lower())


def batches(chunks):
    """Chroma takes few more than this at once."""
    return (chunks[start : start + 5000] for start in range(0, len(chunks), 5000))


def langchain(data, folder, *, hybrid):
    from langchain_chroma import Chroma
    from langchain_classic.retrievers import EnsembleRetriever
    from langchain_community.retrievers import BM25Retriever  # it warns that it is no longer maintained

    listed = {text: vector.tolist() for text, vector in data.vectors.items()}

    class Embeddings:
        def embed_documents(self, texts):
            return [listed[text] for text in texts]

        def embed_query(self, text):
            return listed[text]

    store = Chroma("papers", Embeddings(), client=chroma_client(folder))
    both = EnsembleRetriever(retrievers=[store.as_retriever(search_kwargs={"k": 10})] * 2)
    search = both.invoke if hybrid else partial(store.similarity_search, k=10)

    def add(_):
        if hybrid:
            sources, texts = zip(*data.chunks, strict=True)
            labels = [{"source": id} for id in sources]
            both.retrievers[0] = BM25Retriever.from_texts(texts, labels, k=10, preprocess_func=words)
        for batch in batches(data.chunks):
            store.add_texts([text for _, text in batch], [{"source": id} for id, _ in batch])

    return add, lambda query: [found.metadata["source"] for found in search(query)]


def llamaindex(data, folder, *, hybrid):
    from llama_index.core import MockEmbedding, QueryBundle, VectorStoreIndex
    from llama_index.core.schema import TextNode
    from llama_index.vector_stores.chroma import ChromaVectorStore

    listed = {text: vector.tolist() for text, vector in data.vectors.items()}
    store = ChromaVectorStore(chroma_client(folder).create_collection("papers", embedding_function=None))
    retriever = VectorStoreIndex.from_vector_store(store, MockEmbedding(384)).as_retriever(similarity_top_k=10)

    def add(_):
        for batch in batches(data.chunks):
            store.add([TextNode(text=text, embedding=listed[text], metadata={"source": id}) for id, text in batch])

    def search(query):
        return [found.metadata["source"] for found in retriever.retrieve(QueryBundle(query, embedding=listed[query]))]

    return add, search


async def one_framework(data, name):
    with scratch() as folder:
        add, search = globals()[name.split()[0]](data, folder, hybrid="hybrid" in name)
        _, (add_wall,), (add_cpu,) = await timed(add, [None])
        await timed(search, list(data.relevant)[:50])
        rankings, wall, cpu = await timed(search, data.relevant)
    print(json.dumps([add_wall, add_cpu, median(wall), mean(cpu), data.ndcg(rankings)]))


async def peers(_):
    if not PEERS.exists():
        venv.create(PEERS, with_pip=True)
        install = [PEERS / "bin/pip", "install", "-q", *PINS.split(), "-e", f"{HERE.parent}[knowledge]"]
        await asyncio.to_thread(subprocess.run, install, check=True)
    runs = defaultdict(list)
    for _, name in itertools.product(range(2), FRAMEWORKS):
        runs[name].append(in_a_process(PEERS / "bin/python", "one_framework", name))
    best = [[name, *(f"{min(column):.4g}" for column in zip(*rows, strict=True))] for name, rows in runs.items()]
    headings = "best of 2", "index, ms", "CPU ms", "query, median ms", "mean CPU ms", "nDCG@10"
    print_table([headings, *best])


def in_a_process(python, *arguments):
    return json.loads(subprocess.run([python, __file__, sys.argv[1], *arguments], stdout=-1, check=True).stdout)


async def one_start(data, url):
    """A new process, which has yet to connect."""
    async with Knowledge(url, embedder=data) as knowledge:
        _, (connecting,), _ = await timed(knowledge.passages, ["no such source"])
        _, (first, *following), _ = await timed(knowledge.search, list(data.relevant)[:31])
        _, (filtered,), _ = await timed(partial(knowledge.search, filter={"half": 0}), list(data.relevant)[:1])
    print(json.dumps([connecting, first, median(following), max(following), filtered]))


async def one_filtered_start(data, url):
    async with Knowledge(url, embedder=data) as knowledge:
        await knowledge.passages("no such source")
        _, wall, _ = await timed(partial(knowledge.search, filter={"half": 0}), list(data.relevant)[:1])
    print(json.dumps(wall))


async def scale(data):
    filters = {"no filter": None, "half pass": {"half": 0}, "1% pass": {"hundredth": 7}}
    writes = {"an add": ["new"], "a replacement": ["0"], "ten, in ten blocks": list(map(str, range(5000, LARGE, 9500)))}
    rows = ["index, s", "connecting, ms", "first query, ms", "the next 30, median", "slowest", "then a first filter"]
    rows += ["first query, with a filter", *(f"{name}, median / 95% ms" for name in filters)]
    columns = [[f"{LARGE:,} chunks", *rows, *(f"{name} / the next query, filtered, ms" for name in writes)]]
    with databases() as urls:
        for name, url in urls.items():
            async with Knowledge(url, embedder=data) as knowledge:
                texts, queries = enumerate(data.invented(LARGE)), list(data.relevant)[:100]
                documents = (Document(text, str(n), {"half": n % 2, "hundredth": n % 100}) for n, text in texts)
                _, (adding,), _ = await timed(knowledge.add_many, [documents])
                child = partial(in_a_process, sys.executable)
                starts = [child("one_start", url) + child("one_filtered_start", url) for _ in range(3)]
                columns.append([name, number(adding / 1000), *map(number, map(median, zip(*starts, strict=True)))])
                await timed(knowledge.search, queries[:30])
                for filter in filters.values():
                    found, wall, _ = await timed(partial(knowledge.search, filter=filter), queries)
                    assert all(len(hits) == 5 for hits in found)
                    columns[-1].append(f"{number(median(wall))} / {number(quantiles(wall, n=20)[-1])}")
                for sources, word in zip(writes.values(), ("kettle", "toaster", "teapot"), strict=True):
                    documents = [Document(f"A new {word}", source, {"half": 0}) for source in sources]
                    _, (writing,), _ = await timed(knowledge.add_many, [documents])
                    (hits,), (after,), _ = await timed(partial(knowledge.search, filter={"half": 0}), [f"new {word}"])
                    assert hits[0].source in sources
                    columns[-1].append(f"{number(writing)} / {number(after)}")
    print_table(list(map(list, zip(*columns, strict=True))))


def peak_megabytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, a child's `ru_maxrss` starts from its parent's.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10


async def one_folder(data, count):
    with scratch() as folder:
        texts, docs = data.invented(int(count) * 4), Path(folder, "docs")
        for n in range(int(count)):
            (docs / str(n // 100)).mkdir(parents=True, exist_ok=True)
            (docs / f"{n // 100}/{n}.md").write_text("\n\n".join(itertools.islice(texts, 4)))
        async with Knowledge(f"sqlite:///{folder}/index.db", embedder=data) as knowledge:
            reports, wall, cpu = await timed(knowledge.index, [docs, docs])
    assert reports[0].added == reports[1].unchanged == int(count)
    print(json.dumps([reports[0].chunks, wall[0] / 1000, cpu[0] / 1000, wall[1] / 1000, peak_megabytes()]))


async def memory(_):
    rows = [[f"{n:,}", *map(number, in_a_process(sys.executable, "one_folder", str(n)))] for n in (3000, 30_000)]
    print_table([["files", "chunks", "index, s", "CPU s", "again, s", "peak MB"], *rows])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    scifact, names = SciFact(sys.argv[1]), sys.argv[2:] or ["quality", "peers", "scale", "memory"]
    if names[0].startswith("one_"):
        asyncio.run(globals()[names[0]](scifact, names[1]))
    else:
        for part in names:
            asyncio.run(globals()[part](scifact))
            print()
