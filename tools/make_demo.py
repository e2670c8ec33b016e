"""Rebuild the demo corpus and the demo classifier: python -m tools.make_demo

A language model wrote these sentences for this project. No document is from the real corpus.
"""

import random
import shutil
import tempfile

from rp2_utils.classifiers.finding import DEMO_MODEL_FILE
from rp2_utils.corpus.shard import DUPLICATES, Shard
from rp2_utils.storage.locate import DEMO
from tools.made_up import write_corpus

SENTENCES = {
    "en": """
        The ferry to the outer islands leaves at seven when the tide allows.
        Our bakery now sells rye loaves on Tuesdays and on Saturday mornings.
        Volunteers counted forty herons along the northern bank last spring.
        A bicycle chain lasts much longer if you wipe it after every wet ride.
        The library has moved its map collection to a brighter room upstairs.
        Plant garlic in autumn, about a hand apart, with the pointed end up.
        Nobody remembers who first painted the lighthouse door bright green.
        Evening classes in bookbinding begin again during the second week of March.
        The old mill still turns on windy days, although it grinds nothing.
        Bring a warm coat, because the observatory dome is never heated.
        Apples from the school orchard will be pressed for juice this weekend.
        Repairs to the footbridge should be finished before the summer fair.
    """,
    "es": """
        El mercado del puerto abre temprano y cierra cuando se acaba el pescado.
        Los vecinos pintaron la fuente de la plaza durante el último verano.
        Conviene regar los tomates al atardecer, sin mojar nunca las hojas.
        La biblioteca presta ahora instrumentos de música además de libros.
        Un sendero nuevo une el molino viejo con la ermita del monte.
        Nuestra panadería prepara empanadas de calabaza todos los domingos.
        Las cigüeñas volvieron al campanario antes de lo que se esperaba.
        El taller de cerámica admite alumnos sin ninguna experiencia previa.
        Para subir al faro hacen falta buenos zapatos y algo de paciencia.
        Este año la feria del queso se celebrará junto al río.
        Una tormenta dejó sin luz al pueblo durante casi toda la tarde.
        El tren de la sierra solo circula los fines de semana.
    """,
    "it": """
        Il traghetto per le isole parte soltanto quando il mare è calmo.
        La nostra bottega ripara biciclette antiche da quasi trent'anni.
        In autunno i ragazzi della scuola raccolgono le olive del convento.
        Per un buon risotto servono brodo caldo, pazienza e poco burro.
        La biblioteca comunale resterà aperta fino a tardi ogni giovedì.
        Un sentiero ripido porta dal lago fino al vecchio osservatorio.
        Gli aironi sono tornati a fare il nido lungo il canale.
        Il corso di legatoria comincia nella seconda settimana di marzo.
        Nessuno ricorda chi abbia dipinto di verde la porta del faro.
        Sabato mattina la piazza ospita un piccolo mercato di semi.
        I lavori sul ponte dovrebbero finire prima della festa del paese.
        Conviene potare le rose quando le gelate sono ormai passate.
    """,
}
# Pages that a filter should drop.
JUNK = {
    "en": "Home\nAbout\nPlease enable javascript to see the menu.",
    "es": "Inicio\nContacto\nPágina en construcción...",
    "it": "\n".join(f"• offerta numero {n} del nostro catalogo" for n in range(12)),
}
LISTED = "2023-06/0171/it_head"  # its duplicates file is in the index of missing files


def train_classifier() -> None:
    """It tells the sentences from the junk. Parts of words give any text a score of its own.

    Stored work knows a model by its SHA-256, so a new file cannot continue what the old one began.
    """
    import fasttext

    kinds = {"hq": SENTENCES, "junk": JUNK}
    lines = [
        f"__label__{label} {line.strip()}\n"
        for label, texts in kinds.items()
        for text in texts.values()
        for line in text.strip().split("\n")
    ]
    random.Random(0).shuffle(lines)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.writelines(lines)
        file.flush()
        # With fewer than 11 threads, the library leaves some of the first weights unset.
        how = {"dim": 4, "minn": 2, "maxn": 4, "bucket": 1009, "epoch": 200, "thread": 12}
        fasttext.train_supervised(file.name, verbose=0, **how).save_model(str(DEMO_MODEL_FILE))


def main() -> None:
    rng = random.Random(0)

    def pages(language: str, count: int) -> list[str]:
        sentences = [line.strip() for line in SENTENCES[language].strip().split("\n")]
        return ["\n".join(rng.sample(sentences, rng.randint(6, 12))) for _ in range(count)]

    texts = {}
    for language in SENTENCES:
        new = texts[f"2023-14/0000/{language}_head"] = [*pages(language, 4), JUNK[language]]
        near_copy = new[1] + "\n2023"
        texts[f"2023-06/0000/{language}_head"] = [*pages(language, 3), new[0], near_copy, new[4]]
    texts["2023-06/0000/en_middle"] = [*pages("en", 3), texts["2023-06/0000/en_head"][0]]
    texts["2023-06/0000/en_tail"] = [*pages("en", 3), JUNK["en"]]
    texts[LISTED] = pages("it", 3)

    shutil.rmtree(DEMO, ignore_errors=True)
    write_corpus(DEMO, texts)
    (DEMO / Shard.named(LISTED).path(DUPLICATES)).unlink()
    if not DEMO_MODEL_FILE.exists():
        train_classifier()


if __name__ == "__main__":
    main()
