"""Real programs, and kinds of bad input for each. A kind makes a file's content from a number and a word."""

import gzip
import io
import json
import lzma
import random
import struct
import subprocess
import sys
import tarfile
import wave
import zipfile
from typing import NamedTuple


class Program(NamedTuple):
    suffix: str
    # A command, or a handler that takes the file's path.
    run: object
    version: str
    kinds: dict
    locale: str = "C.UTF-8"


def noise(n):
    return random.Random(n).randbytes(3000 + 977 * n)


def prose(n, word):
    return f"{word} was here, and wrote {n} lines.\n".encode() * (40 + 9 * n)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x55]) + data[at:][1:]


def wav(n, code=1, channels=1):
    with wave.open(out := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, (8000, 22050, 44100)[n % 3], 0, "NONE", ""))
        sound.writeframes(noise(n)[:2000] * (n + 1))
    return out.getvalue()[:20] + struct.pack("<HH", code, channels) + out.getvalue()[24:]


def zipped(n, word, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        archive.writestr(f"{word}.txt", prose(n, word))
    return out.getvalue()


def tarred(n, word):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        (member := tarfile.TarInfo(f"{word}.bin")).size = len(noise(n))
        archive.addfile(member, io.BytesIO(noise(n)))
    return out.getvalue()


def made_by(command, data=b""):
    return subprocess.run(command.split(), input=data, capture_output=True, check=True).stdout


def clip(source, word, layout="-movflags frag_keyframe+empty_moov"):
    return made_by(f"ffmpeg -f lavfi -i {source} -t 0.2 -metadata title={word} {layout} -f mp4 -")


def pdf(n, word, trailer=""):
    return (
        f"%PDF-1.4\n%{word * n}\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
        f"2 0 obj<</Type/Pages/Kids[]/Count 0>>endobj\n{trailer}"
    )


def lines(n, filler, last):
    return "".join(filler.replace("N", str(each)) + "\n" for each in range(3 * n + 1)) + last + "\n"


def record(**fields):
    return json.dumps(fields)


def validate(path):
    import pydantic

    class Order(pydantic.BaseModel):
        customer: str
        amount: pydantic.PositiveInt

    Order(**json.loads(path.read_text()))


def load_yaml(path):
    import yaml

    with path.open() as text:
        yaml.safe_load(text)


def check_schema(path):
    import jsonschema

    properties = {"amount": {"type": "integer", "minimum": 0}, "country": {"enum": ["de", "fr"]}}
    jsonschema.validate(json.loads(path.read_text()), {"properties": properties, "required": ["amount"]})


def read_table(path):
    from pyarrow import csv

    names = csv.ReadOptions(column_names=["name", "amount"])
    csv.read_csv(path, names, convert_options=csv.ConvertOptions(column_types={"amount": "int64"}))


def reads(n, last):
    return "@SQ\tSN:chr1\tLN:1000\n" + lines(n, "rN\t0\tchr1\t1\t0\t4M\t*\t0\t0\tACGT\tIIII", last)


def messages(n, last):
    return 'syntax = "proto3";\n' + lines(n, "// N", last)


def python_package(name):
    return f"{sys.executable} -c \"import importlib.metadata as m; print('{name}', m.version('{name}'))\""


ORDERS = {
    "no amount": lambda n, w: record(customer=w, id=n),
    "text": lambda n, w: record(customer=w, amount=w),
    "negative": lambda n, w: record(customer=w, amount=-7 * n - 1),
}
TARS = {
    "not an archive": prose,
    "cut short": lambda n, w: tarred(n, w)[: 1024 + 100 * n],
    "bad gzip sum": lambda n, w: flipped(gzip.compress(tarred(n, w)), -6),
}
C_SOURCES = {
    "undeclared": lambda n, w: lines(n, "int vN;", f"int f(void) {{ return {w}; }}"),
    "no header": lambda n, w: lines(n, "int vN;", f"#include <{w}.h>"),
    "no semicolon": lambda n, w: lines(n, "int vN;", f"int {w}(void) {{ return {n} }}"),
    "unknown type": lambda n, w: lines(n, "int vN;", f"{w} x;"),
}
ROWS = {
    "text": lambda n, w: lines(n, "cN,1", f"{w},{w}"),
    "duplicate": lambda n, w: lines(n, "cN,1", f"{w},1\n{w},2"),
    "extra column": lambda n, w: lines(n, "cN,1", f"{w},{n},x"),
    "negative": lambda n, w: lines(n, "cN,1", f"{w},-{n + 1}"),
}
TABLE = "create temp table t (name text primary key, amount int check (amount > 0))"
IMAGES = {
    "empty": lambda n, w: "",
    "cut short": lambda n, w: f"P5 {200 + n} 200 255\n{w}",
    "no size": lambda n, w: f"P5 0 {n} 255\n",
    "too wide": lambda n, w: f"P5 {20000 + 1111 * n} 2 255\n" + "a" * 60000,
}
PORTABLE_IMAGES = {"not an image": prose} | {kind: IMAGES[kind] for kind in ("empty", "cut short", "no size")}

PROGRAMS = {
    "convert": Program(".pgm", ["/usr/bin/convert", "{path}", "{out}"], "/usr/bin/convert -version", IMAGES),
    "pydantic": Program(".json", validate, python_package("pydantic"), ORDERS),
    "ffmpeg": Program(
        ".mp4",
        ["ffmpeg", "-i", "{path}", "-map", "0:v", "-pix_fmt", "yuv420p", "-f", "mp4", "{out}"],
        "ffmpeg -version",
        {
            "no index": lambda n, w: (
                clip("testsrc=s=64x64", w)[:36] + struct.pack(">I4s", 0, b"mdat") + noise(n)
            ),
            "no video": lambda n, w: clip(f"sine=r={(8000, 44100)[n % 2]}", w),
            "odd width": lambda n, w: clip(f"testsrc=s={65 + 2 * n}x64", w),
            "odd height": lambda n, w: clip(f"testsrc=s=64x{65 + 2 * n}", w),
        },
    ),
    "unzip": Program(
        ".zip",
        ["unzip", "-t", "{path}"],
        "unzip -v",
        {
            "not an archive": prose,
            "bad sum": lambda n, w: flipped(zipped(n, w), 200),
            "bad member header": lambda n, w: flipped(zipped(n, w), 2),
        },
    ),
    "tar, German": Program(".tar", ["tar", "tf", "{path}"], "tar --version", TARS, "de_DE.UTF-8"),
    "gcc": Program(".c", ["gcc", "-fsyntax-only", "{path}"], "gcc --version", C_SOURCES),
    "xz, French": Program(
        ".xz",
        ["xz", "-t", "{path}"],
        "xz --version",
        {
            "not xz": prose,
            "cut short": lambda n, w: lzma.compress(noise(n))[: 500 + n],
            "corrupt": lambda n, w: flipped(lzma.compress(noise(n)), 300 + n),
        },
        "fr_FR.UTF-8",
    ),
    "psql": Program(
        ".csv",
        [
            "psql",
            "-Xq",
            "-v",
            "ON_ERROR_STOP=1",
            "-c",
            TABLE,
            "-c",
            "\\copy t from program 'cat \"$BATCHMAP_KEY\"' csv",
        ],
        "psql --version",
        ROWS,
    ),
    "jq": Program(
        ".json",
        ["jq", ".order.amount + 1", "{path}"],
        "jq --version",
        {
            "cut short": lambda n, w: "\n" * n + f'{{"order": {{"{w}": {n}',
            "bare word": lambda n, w: "\n" * n + f'{{"order": x{w}}}',
            "text": lambda n, w: record(order={"amount": w}),
            "list": lambda n, w: record(order=[w] * n),
        },
    ),
    "xmllint": Program(
        ".xml",
        ["xmllint", "--noout", "{path}"],
        "xmllint --version",
        {
            "wrong end tag": lambda n, w: "<a>" + lines(n, "<b>N</b>", f"<{w}>x</b></a>"),
            "unknown entity": lambda n, w: "<a>" + lines(n, "<b>N</b>", f"&{w};</a>"),
            "attribute twice": lambda n, w: "<a>" + lines(n, "<b>N</b>", f'<b {w}="1" {w}="2"/></a>'),
            "not xml": prose,
        },
    ),
    "pdftotext": Program(
        ".pdf",
        ["pdftotext", "{path}", "{out}"],
        "pdftotext -v",
        {
            "not a pdf": prose,
            "no trailer": pdf,
            "no pages": lambda n, w: pdf(n, w, "trailer<</Root 1 0 R>>\n"),
            "empty": lambda n, w: "",
        },
    ),
    "sox": Program(
        ".wav",
        ["sox", "{path}", "-n"],
        "sox --version",
        {
            "not a wav": prose,
            "unknown encoding": lambda n, w: wav(n, code=0x7000 + n),
            "no channels": lambda n, w: wav(n, channels=0),
            "no data": lambda n, w: wav(n)[:36],
        },
    ),
    "node": Program(
        ".json",
        [
            "node",
            "-e",
            "o = JSON.parse(fs.readFileSync(process.argv[1])); BigInt(o.order.amount); new URL(o.order.site)",
            "{path}",
        ],
        "node --version",
        {
            "cut short": lambda n, w: f'{{"order": "{w * (n + 1)}',
            "no order": lambda n, w: record(customer=w),
            "text": lambda n, w: record(order={"amount": w}),
            "bad address": lambda n, w: record(order={"amount": n, "site": w}),
        },
    ),
    "java": Program(
        ".txt",
        ["java", "-Xshare:auto", "-XX:TieredStopAtLevel=1", "Load", "{path}"],
        "java -version",
        {
            "text": lambda n, w: f"{w},2026-01-01,MONDAY",
            "bad date": lambda n, w: f"{n},2026-{13 + n}-01,MONDAY",
            "unknown day": lambda n, w: f"{n},2026-01-01,{w.upper()}",
            "too few": lambda n, w: f"{n}",
        },
    ),
    "perl": Program(
        ".json",
        [
            "perl",
            "-MJSON::PP",
            "-0777",
            "-Mstrict",
            "-ne",
            "my $o = decode_json($_); print 1 / $$o[0][0]",
            "{path}",
        ],
        "perl -e 'print qq(perl $^V)'",
        {
            "bare word": lambda n, w: " " * n + f"[x{w}]",
            "object": lambda n, w: record(customer=w),
            "text": lambda n, w: json.dumps([w]),
            "zero": lambda n, w: json.dumps([[0, w]]),
        },
    ),
    "ruby": Program(
        ".csv",
        [
            "ruby",
            "-rcsv",
            "-rdate",
            "-e",
            "CSV.foreach(ARGV[0]) do |a, b| Integer(a); Date.iso8601(b) end",
            "{path}",
        ],
        "ruby --version",
        {
            "text": lambda n, w: lines(n, "N,2026-01-01", f"{w},2026-01-01"),
            "bad date": lambda n, w: lines(n, "N,2026-01-01", f"1,{w}"),
            "open quote": lambda n, w: lines(n, "N,2026-01-01", f'1,"{w}'),
            "stray quote": lambda n, w: lines(n, "N,2026-01-01", f'1,{w}"x'),
        },
    ),
    "php": Program(
        ".php",
        ["php", "{path}"],
        "php --version",
        {
            "unknown function": lambda n, w: "<?php\n" + lines(n, "$vN = 1;", f"{w}();"),
            "unknown class": lambda n, w: "<?php\n" + lines(n, "$vN = 1;", f"new {w}();"),
            "no semicolon": lambda n, w: "<?php\n" + lines(n, "$vN = 1;", f"$a = 1 ${w} = 2;"),
            "zero": lambda n, w: "<?php\n" + lines(n, "$vN = 1;", f"${w} = {n} % 0;"),
        },
    ),
    "rustc": Program(
        ".rs",
        ["rustc", "--crate-type=lib", "--crate-name=upload", "--emit=metadata", "-o", "{out}", "{path}"],
        "rustc --version",
        {
            "undeclared": lambda n, w: lines(n, "// N", f"pub fn f() -> i32 {{ {w} }}"),
            "wrong type": lambda n, w: lines(n, "// N", f'pub fn {w}() -> i32 {{ "{w}" }}'),
            "unclosed": lambda n, w: lines(n, "// N", f"pub fn {w}() {{"),
        },
    ),
    "tclsh": Program(
        ".tcl",
        ["tclsh", "{path}"],
        "echo 'puts \"Tcl $tcl_patchLevel\"' | tclsh",
        {
            "unknown command": lambda n, w: lines(n, "set vN 1", f"x{w} {n}"),
            "unknown variable": lambda n, w: lines(n, "set vN 1", f"puts ${w}"),
            "zero": lambda n, w: lines(n, "set vN 1", f"set {w} [expr {n} / 0]"),
        },
    ),
    "git, Russian": Program(
        ".patch",
        ["git", "apply", "--check", "{path}"],
        "git --version",
        {
            "not a patch": prose,
            "no such file": lambda n, w: f"--- a/{w}.txt\n+++ b/{w}.txt\n@@ -{n + 1} +{n + 1} @@\n-a\n+b\n",
            "cut short": lambda n, w: "\n" * n + f"--- a/{w}.txt\n+++ b/{w}.txt\n@@ -1,5 +1,5 @@\n-a\n",
        },
        "ru_RU.UTF-8",
    ),
    "msgfmt, Japanese": Program(
        ".po",
        ["msgfmt", "-o", "{out}", "{path}"],
        "msgfmt --version",
        {
            "twice": lambda n, w: lines(n, "# N", f'msgid "{w}"\nmsgstr "a"\nmsgid "{w}"\nmsgstr "b"'),
            "unknown keyword": lambda n, w: lines(n, "# N", f'msgid "a"\nmsgstr "b"\n{w} "c"'),
            "open quote": lambda n, w: lines(n, "# N", f'msgid "a"\nmsgstr "{w}'),
        },
        "ja_JP.UTF-8",
    ),
    "mlr": Program(
        ".csv",
        ["mlr", "--icsv", "--ojson", "put", "$c = asserting_int($b); $d = asserting_not_empty($a)", "{path}"],
        "mlr --version",
        {
            "extra column": lambda n, w: "a,b\n" + lines(n, "cN,1", f"{w},1,2,3"),
            "text": lambda n, w: "a,b\n" + lines(n, "cN,1", f"{w},{w}"),
            "no name": lambda n, w: "a,b\n" + lines(n, "cN,1", f",{n}"),
        },
    ),
    "PyYAML": Program(
        ".yaml",
        load_yaml,
        python_package("PyYAML"),
        {
            "tab": lambda n, w: lines(n, "kN: 1", f"\t{w}: 1"),
            "unknown alias": lambda n, w: lines(n, "kN: 1", f"a: *{w}"),
            "two colons": lambda n, w: lines(n, "kN: 1", f"a: {w}: 1"),
            "open quote": lambda n, w: lines(n, "kN: 1", f'a: "{w}'),
        },
    ),
    "jsonschema": Program(".json", check_schema, python_package("jsonschema"), ORDERS),
    "sqlite3": Program(
        ".sql",
        ["sh", "-c", 'sqlite3 -bail :memory: < "$BATCHMAP_KEY"'],
        "sqlite3 --version",
        {
            "no table": lambda n, w: lines(n, "select N;", f"select * from {w};"),
            "no column": lambda n, w: lines(n, "select N;", f"select {w};"),
            "syntax": lambda n, w: lines(n, "select N;", f"{w} {n};"),
            "duplicate": lambda n, w: f"create table t (a unique);\ninsert into t values ('{w}'), ('{w}');",
        },
    ),
    "lua": Program(
        ".lua",
        ["lua5.4", "{path}"],
        "lua5.4 -v",
        {
            "call nil": lambda n, w: lines(n, "vN = 1", f"{w}()"),
            "index nil": lambda n, w: lines(n, "vN = 1", f"{w}.x = 1"),
            "add nil": lambda n, w: lines(n, "vN = 1", f"x = {w} + 1"),
            "open quote": lambda n, w: lines(n, "vN = 1", f'x = "{w}'),
        },
    ),
    "python, traceback": Program(
        ".csv",
        [
            "python3",
            "-c",
            "import sys\nfor row in open(sys.argv[1]):\n a, b = row.split(',')\n 1 / int(b)",
            "{path}",
        ],
        "python3 --version",
        {
            "text": ROWS["text"],
            "extra column": ROWS["extra column"],
            "zero": lambda n, w: lines(n, "cN,1", f"{w},0"),
            "not UTF-8": lambda n, w: w.encode() + bytes([0xF8 + n]),
        },
    ),
    # The rules were not made with the programs from here on in view.
    "zstd": Program(
        ".zst",
        ["zstd", "-t", "{path}"],
        "zstd --version",
        {
            "not zstd": prose,
            "cut short": lambda n, w: made_by("zstd", noise(n))[: 500 + n],
            "bad sum": lambda n, w: flipped(made_by("zstd", noise(n)), 300 + n),
        },
    ),
    "7z": Program(
        ".zip",
        ["7z", "t", "{path}"],
        "7z | grep -m1 Version",
        {
            "not an archive": prose,
            "bad sum": lambda n, w: flipped(zipped(n, w), 200),
            "cut short": lambda n, w: zipped(n, w)[: 300 + n],
        },
    ),
    "flac": Program(
        ".wav",
        ["flac", "-o", "{out}", "{path}"],
        "flac --version",
        {
            "not a wav": prose,
            "unknown encoding": lambda n, w: wav(n, code=0x7000 + n),
            "no channels": lambda n, w: wav(n, channels=0),
        },
    ),
    "nasm": Program(
        ".asm",
        ["nasm", "-o", "{out}", "{path}"],
        "nasm -v",
        {
            "unknown symbol": lambda n, w: lines(n, "nop", f"jmp {w}"),
            "twice": lambda n, w: lines(n, "nop", f"{w}: nop\n{w}: nop"),
            "bad operands": lambda n, w: lines(n, "nop", f"mov {n}, ax"),
            "no include": lambda n, w: lines(n, "nop", f'%include "{w}.inc"'),
        },
    ),
    "gawk, French": Program(
        ".awk",
        ["gawk", "-f", "{path}"],
        "gawk --version",
        {
            "unknown function": lambda n, w: lines(n, "# N", f"BEGIN {{ {w}() }}"),
            "zero": lambda n, w: lines(n, "# N", f"BEGIN {{ print {n} / {w} }}"),
            "open quote": lambda n, w: lines(n, "# N", f'BEGIN {{ print "{w} }}'),
            "not an array": lambda n, w: lines(n, "# N", f"BEGIN {{ {w} = 1; {w}[1] = 2 }}"),
        },
        "fr_FR.UTF-8",
    ),
    "bash, German": Program(
        ".sh",
        ["bash", "-eu", "{path}"],
        "bash --version",
        {
            "unknown command": lambda n, w: lines(n, "# N", f"x{w} {n}"),
            "unknown variable": lambda n, w: lines(n, "# N", f"echo ${w}"),
            "zero": lambda n, w: lines(n, "# N", f"let {w}={n}/0"),
            "open quote": lambda n, w: lines(n, "# N", f'echo "{w}'),
        },
        "de_DE.UTF-8",
    ),
    "qpdf": Program(
        ".pdf",
        ["qpdf", "{path}", "{out}"],
        "qpdf --version",
        {"not a pdf": prose, "no trailer": pdf, "no root": lambda n, w: pdf(n, w, "trailer<</Size 3>>\n")},
    ),
    "samtools": Program(
        ".sam",
        ["samtools", "view", "-b", "-o", "{out}", "{path}"],
        "samtools --version | head -1",
        {
            "not a sam": prose,
            "short quality": lambda n, w: reads(n, f"{w}\t0\tchr1\t1\t0\t4M\t*\t0\t0\tACGT\tII"),
            "wrong cigar": lambda n, w: reads(n, f"{w}\t0\tchr1\t1\t0\t{n + 5}M\t*\t0\t0\tACGT\tIIII"),
        },
    ),
    "gzip": Program(
        ".gz",
        ["gzip", "-t", "{path}"],
        "gzip --version",
        {
            "not gzip": prose,
            "cut short": lambda n, w: gzip.compress(noise(n))[: 500 + n],
            "bad sum": lambda n, w: flipped(gzip.compress(noise(n)), -6),
            "bad length": lambda n, w: flipped(gzip.compress(noise(n)), -2),
        },
    ),
    "cjpeg": Program(".pgm", ["cjpeg", "-outfile", "{out}", "{path}"], "cjpeg -version", PORTABLE_IMAGES),
    "make, Spanish": Program(
        ".mk",
        ["make", "-f", "{path}"],
        "make --version",
        {
            "no rule": lambda n, w: lines(n, "# N", f"all: {w}.o"),
            "no separator": lambda n, w: lines(n, "# N", f"all:\n  echo {w}"),
            "failed recipe": lambda n, w: lines(n, "# N", f"{w}:\n\t@false"),
            "recursive": lambda n, w: lines(n, "# N", f"{w} = $({w})\nall: $({w})"),
        },
        "es_ES.UTF-8",
    ),
    "protoc": Program(
        ".proto",
        ["protoc", "-I", "/", "-o", "{out}", "{path}"],
        "protoc --version",
        {
            "unknown type": lambda n, w: messages(n, f"message A {{ {w} x = 1; }}"),
            "number twice": lambda n, w: messages(
                n, f"message A {{ bool {w} = {n + 1}; bool y = {n + 1}; }}"
            ),
            "no semicolon": lambda n, w: messages(n, f"message A {{ bool {w} = 1 }}"),
            "no number": lambda n, w: messages(n, f"message A {{ bool {w}; }}"),
        },
    ),
    "javac": Program(
        ".java",
        ["javac", "-J-XX:TieredStopAtLevel=1", "{path}"],
        "javac -version",
        {
            "undeclared": lambda n, w: lines(n, "// N", f"class A {{ int x = {w}; }}"),
            "wrong type": lambda n, w: lines(n, "// N", f'class A {{ int {w} = "{w}"; }}'),
            "no semicolon": lambda n, w: lines(n, "// N", f"class A {{ int {w} = {n} }}"),
        },
    ),
    "guile": Program(
        ".scm",
        ["guile", "--no-auto-compile", "{path}"],
        "guile --version",
        {
            "unbound": lambda n, w: lines(n, "; N", f"(display {w})"),
            "wrong type": lambda n, w: lines(n, "; N", f'(+ {n} "{w}")'),
            "unclosed": lambda n, w: lines(n, "; N", f"(define ({w})"),
        },
    ),
    "pyarrow": Program(
        ".csv",
        read_table,
        python_package("pyarrow"),
        {
            "text": ROWS["text"],
            "extra column": ROWS["extra column"],
            "empty": lambda n, w: "",
        },
    ),
}

JAVA = """
public class Load {
    public static void main(String[] paths) throws Exception {
        String[] row = java.nio.file.Files.readString(java.nio.file.Path.of(paths[0])).split(",");
        Integer.parseInt(row[0]);
        java.time.LocalDate.parse(row[1]);
        java.time.DayOfWeek.valueOf(row[2]);
    }
}
"""
