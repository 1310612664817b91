"""Each check of the audit meets a package that breaks it, and one that does not.

The packages are packed here and not by a builder, which would mend or refuse most of them.
"""

import asyncio
import json
import os
import random
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from rattler.index import index_fs

from apex_channel.build.audit import audit
from apex_channel.net.solver import Solver, with_cuda_driver

GLIBC = "__glibc >=2.17,<3.0.a0"
RUNTIMES = [GLIBC, "libgcc >=14", "libstdcxx >=14"]
LIBRARY = "lib/libtoy.so"
BESIDE = "-Wl,-rpath,$ORIGIN"
SERIAL = count()

PLAIN = 'extern "C" int toy_one() { return 1; }'
KERNEL = "__attribute__((global)) void NAME(float *x) { *x = 1; }"
# What clang's generated code takes from HIP's headers.
HIP_KERNEL = f"""
struct dim3 {{ unsigned x, y, z; }};
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
{KERNEL}
"""


@pytest.fixture(scope="module")
def solver():
    return Solver()


@pytest.fixture(scope="module")
def toolchain(solver, tmp_path_factory):
    """Installs compilers, and returns a function that makes a file with one of them."""

    def install(*specs):
        prefix = tmp_path_factory.mktemp("toolchain")
        specs = [*specs, "sysroot_linux-64 2.28.*", "libzlib"]
        solver.install(solver.solve(specs, with_cuda_driver(solver.machine, None)), prefix)

        def make(program, source, *arguments, suffix=".cpp", output="out"):
            folder = tmp_path_factory.mktemp("compiled")
            (folder / f"in{suffix}").write_text(source)
            command = [prefix / "bin" / program, f"in{suffix}", *arguments, "-o", output]
            env = {"PATH": f"{prefix}/bin{os.pathsep}{os.defpath}"}
            result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            return folder / output

        make.prefix = prefix
        return make

    return install


@pytest.fixture(scope="module")
def tools(toolchain):
    return toolchain("gxx_linux-64 14.*", "cuda-nvcc_linux-64 12.9.*")


@pytest.fixture(scope="module")
def link(tools):
    """Makes a library whose only search paths are those given."""
    # gcc's own specs would add the toolchain's folder.
    specs = tools.prefix / "plain.specs"
    gxx = "x86_64-conda-linux-gnu-g++"
    specs.write_bytes(subprocess.check_output([tools.prefix / "bin" / gxx, "-dumpspecs"]))

    def link(source, *flags, shared=True, **options):
        kind = ["-shared"] if shared else []
        common = [f"-specs={specs}", "-fPIC", "-Wl,--as-needed", f"-L{tools.prefix}/lib"]
        return tools(gxx, source, *kind, *flags, *common, **options)

    return link


@pytest.fixture
def install(solver, tmp_path):
    """Packs `files` (a Path is a file, a string a link's target) as `toy`, and installs it."""

    def install(files, depends=RUNTIMES, beside=()):
        folder = tmp_path / str(next(SERIAL))
        tree, channel, prefix = folder / "tree", folder / "channel", folder / "env"
        for name, content in files.items():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                (tree / name).symlink_to(content)
            else:
                (tree / name).write_bytes(content.read_bytes())
        kinds = {name: "softlink" if (tree / name).is_symlink() else "hardlink" for name in files}
        paths = [{"_path": name, "path_type": kind} for name, kind in kinds.items()]
        index = {"name": "toy", "version": "1", "build": f"audit{folder.name}", "build_number": 0}
        (tree / "info").mkdir()
        (tree / "info/paths.json").write_text(json.dumps({"paths_version": 1, "paths": paths}))
        index |= {"subdir": "linux-64", "depends": list(depends)}
        (tree / "info/index.json").write_text(json.dumps(index))
        (channel / "linux-64").mkdir(parents=True)
        with tarfile.open(channel / f"linux-64/toy-1-{index['build']}.tar.bz2", "w:bz2") as archive:
            for name in ["info/index.json", "info/paths.json", *files]:
                archive.add(tree / name, name)
        asyncio.run(index_fs(channel))
        solver.install(solver.solve(["toy", *beside], solver.machine, [channel]), prefix)
        return prefix

    return install


def only_fault(prefix, **promises):
    faults = audit(prefix, "toy", promises)
    assert len(faults) == 1, faults
    return faults[0]


def nvcc(tools, name, targets, *flags):
    """Compiles a kernel for targets such as "sm_90 compute_90"."""
    codes = [f"-gencode=arch=compute_{t.split('_')[1]},code={t}" for t in targets.split()]
    host = ["-ccbin=x86_64-conda-linux-gnu-g++", "-Xcompiler=-fPIC"]
    source = KERNEL.replace("NAME", name)
    return tools("nvcc", source, *host, *codes, *flags, suffix=".cu", output="kernel.o")


def test_every_cuda_unit_holds_exactly_the_promised_code(tools, link, install):
    whole = nvcc(tools, "a", "sm_80 sm_90 compute_90", "-c")
    compressed = nvcc(tools, "b", "sm_80 sm_90 compute_90", "-c", "-Xfatbin=-compress-all")
    short = nvcc(tools, "c", "sm_90", "-c")
    good = install({LIBRARY: link(PLAIN, whole, compressed, BESIDE)})
    assert audit(good, "toy", {"gpu_code": "80-real;90"}) == []
    assert "has the unpromised compute_90 (PTX)" in only_fault(good, gpu_code="80-real;90-real")
    assert "lacks sm_120 in 2 of its 2" in only_fault(good, gpu_code="80-real;90;120-real")
    assert "has the unpromised sm_80, sm_90" in only_fault(good, gpu_code="")

    bad = install({LIBRARY: link(PLAIN, whole, short, compressed, BESIDE)})
    assert "lacks sm_80, compute_90 (PTX) in 1 of its 3" in only_fault(bad, gpu_code="80-real;90")


def test_promised_gpu_code_must_exist(link, install):
    prefix = install({LIBRARY: link(PLAIN)})
    assert "holds no GPU code, but promises gfx90a" in only_fault(prefix, gpu_code="gfx90a")


@pytest.mark.parametrize(
    "version",
    ["12.9", *(pytest.param(version, marks=pytest.mark.slow) for version in ("12.0", "13.0"))],
)
def test_a_library_linked_by_nvcc(version, tools, toolchain, install):
    """Its device link adds a unit that has no PTX."""
    if version != "12.9":
        tools = toolchain("gxx_linux-64 12.*", f"cuda-nvcc_linux-64 {version}.*")
    flags = ["-shared", "-Xfatbin=-compress-all", f"-L{tools.prefix}/targets/x86_64-linux/lib"]
    prefix = install({LIBRARY: nvcc(tools, "a", "sm_80 sm_90a sm_89 compute_89", *flags)})

    def gpu_faults(code):
        return [fault for fault in audit(prefix, "toy", {"gpu_code": code}) if "gpu_code" in fault]

    assert gpu_faults("80-real;89;90a-real") == []
    [fault] = gpu_faults("80-real;89;90-real")
    assert "lacks sm_90 and has the unpromised sm_90a in 2 of its 2" in fault


@pytest.mark.slow
def test_every_hip_unit_holds_exactly_the_promised_code(toolchain, link, install):
    clang = toolchain("clang 19.*", "clang-tools 19.*", "lld 19.*", "llvm-tools 19.*")

    def unit(name, targets):
        flags = ["-c", "-fPIC", "-nogpulib", "-nogpuinc", "-fhip-new-launch-api"]
        source = HIP_KERNEL.replace("NAME", name)
        return clang("clang", source, *flags, f"--offload-arch={targets}", suffix=".hip")

    first, second = unit("a", "gfx90a,gfx1100"), unit("b", "gfx90a,gfx1100")
    good = install({LIBRARY: link(PLAIN, first, second, BESIDE)})
    assert audit(good, "toy", {"gpu_code": "gfx90a;gfx1100"}) == []
    assert "has the unpromised gfx1100" in only_fault(good, gpu_code="gfx90a")
    bad = install({LIBRARY: link(PLAIN, first, unit("c", "gfx90a"), BESIDE)})
    assert "lacks gfx1100 in 1 of its 2" in only_fault(bad, gpu_code="gfx90a;gfx1100")


def test_paths_stay_in_the_environment(link, install):
    def searching(folders, tags="--disable-new-dtags"):
        return link(PLAIN, f"-Wl,{tags},-rpath,{folders}")

    unnamed = link(PLAIN, output="libunnamed.so")
    prefix = install(
        {
            "lib/absolute.so": searching("$ORIGIN:/usr/local/cuda/lib64"),
            "lib/climbing.so": searching("${ORIGIN}/../..", "--enable-new-dtags"),
            "lib/empty.so": searching("$ORIGIN:"),
            "lib/fine/inside.so": searching("$ORIGIN/..:${ORIGIN}/../../absent"),
            "lib/fine/link.so": "../libstdc++.so.6",
            "lib/libunnamed.so": unnamed,
            "lib/named.so": link(PLAIN, "-Wl,--no-as-needed", unnamed, BESIDE),
            "lib/system": "/usr/lib",
            "lib/through.so": searching("$ORIGIN/system"),
        }
    )
    assert [fault.split(". ")[0] for fault in audit(prefix, "toy", {})] == [
        'lib/absolute.so has "/usr/local/cuda/lib64" in its RPATH, which is outside the '
        "environment",
        'lib/climbing.so has "${ORIGIN}/../.." in its RUNPATH, which is outside the environment',
        'lib/empty.so has "" in its RPATH, which is relative to the working directory',
        f'lib/named.so needs "{unnamed}", which is outside the environment',
        'lib/through.so has "$ORIGIN/system" in its RPATH, which is outside the environment',
        'lib/system is a link to "/usr/lib", which leads outside the environment',
    ]


def test_a_needed_library_is_declared_and_found(link, install):
    source = 'extern "C" char *zlibVersion(); char *toy_zlib() { return zlibVersion(); }'
    library = link(source, "-l:libz.so.1", BESIDE)
    assert audit(install({LIBRARY: library}, [GLIBC, "libzlib"]), "toy", {}) == []

    # libpng brings libzlib, but only for its own use.
    indirect = install({LIBRARY: library}, [GLIBC, "libpng"])
    assert "needs libz.so.1, which no declared dependency provides" in only_fault(indirect)
    assert "Add libzlib to requirements.run" in only_fault(indirect)
    assert audit(indirect, "toy", {"provided_by_host": ["libz.so.1"]}) == []

    lost = install({"lib/toy/libtoy.so": library}, [GLIBC, "libzlib"])
    assert "in the environment but not on its search path" in only_fault(lost)


def test_own_libraries_and_metapackages_provide(link, install):
    inner = link(PLAIN, "-Wl,-soname,libinner.so.1")
    needs = ["-Wl,--no-as-needed", inner, "-lstdc++", "-lgcc_s", "-lgomp", "-lpthread", BESIDE]
    files = {LIBRARY: link("", *needs), "lib/libinner.so.1": inner}
    depends = [GLIBC, "libgcc-ng >=12", "libstdcxx-ng >=12", "_openmp_mutex"]
    assert audit(install(files, depends), "toy", {}) == []


def test_glibc_symbols_stay_within_the_declared_floor(link, install):
    source = "#include <sys/random.h>\nlong toy_random(void *p) { return getrandom(p, 1, 0); }"
    files = {LIBRARY: link(source)}
    assert audit(install(files, ["__glibc >=2.25"]), "toy", {}) == []
    fault = only_fault(install(files, [GLIBC]))
    assert "needs GLIBC_2.25, but toy admits __glibc 2.17" in fault
    assert '"__glibc >=2.25"' in fault
    assert "sets no floor for __glibc" in only_fault(install(files, []))


def test_gcc_symbols_stay_within_the_declared_floor_not_the_installed_release(link, install):
    source = """
    extern "C" void _ZSt21ios_base_library_initv();
    float toy_widen(_Float16 x) { _ZSt21ios_base_library_initv(); return x; }
    """
    files = {LIBRARY: link(source, BESIDE)}
    enough = [GLIBC, "libstdcxx", "libstdcxx-ng >=13", "libgcc >=12"]
    assert audit(install(files, enough), "toy", {}) == []
    prefix = install(files, [GLIBC, "libstdcxx >=12", "libgcc-ng >=11"], beside=["libstdcxx >=14"])
    assert sorted(fault.split(". ")[0] for fault in audit(prefix, "toy", {})) == [
        "lib/libtoy.so needs GCC_12.0.0, but toy admits libgcc 11",
        "lib/libtoy.so needs GLIBCXX_3.4.32, but toy admits libstdcxx 12",
    ]


def test_libraries_export_only_what_is_promised(link, install, tmp_path):
    source = PLAIN + "int helper() { return 2; } int table[4];"
    script = tmp_path / "exports.map"
    script.write_text("TOY_1 { global: toy_*; local: *; };")
    program = link(source + "int main() {}", "-rdynamic", shared=False)
    hidden = link(source, f"-Wl,--version-script={script}")
    assert (
        audit(install({LIBRARY: hidden, "bin/toy": program}), "toy", {"exports": ["toy_*"]}) == []
    )

    leaky = install({LIBRARY: link(source)})
    assert "exports the unpromised _Z6helperv, table." in only_fault(leaky, exports=["toy_*"])
    assert audit(leaky, "toy", {"exports": ["toy_*", "_Z*", "tabl?"]}) == []
    assert audit(leaky, "toy", {}) == []


def test_libraries_import_only_glibc_and_what_is_promised(link, install):
    source = """
    #include <cstdio>
    #include <string>
    extern "C" void Py_IncRef(void *), optional() __attribute__((weak));
    extern "C" void toy_say(int n) { puts(std::string(n, 'a').c_str()); Py_IncRef(0); optional(); }
    """
    static = ["-static-libstdc++", "-static-libgcc"]
    alone = install({LIBRARY: link(source, *static)}, [GLIBC])
    assert audit(alone, "toy", {"imports": ["Py*"], "requires": ["__glibc"]}) == []
    assert "imports the unpromised Py_IncRef." in only_fault(alone, imports=[])
    shared = install({LIBRARY: link(source, BESIDE)})
    assert "imports the unpromised _Unwind_Resume, _Z" in only_fault(shared, imports=["Py*"])

    # No needed library gives this one away.
    hidden = 'namespace c10 { void warn(); } extern "C" void toy_warn() { c10::warn(); }'
    prefix = install({LIBRARY: link(hidden, *static)}, [GLIBC])
    assert "_ZN3c104warnEv" in only_fault(prefix, imports=["Py*"])


def test_a_package_requires_only_what_is_promised(install, tmp_path):
    metadata = tmp_path / "METADATA"
    metadata.write_text("Name: toy\nRequires-Dist: Torch>=2\nRequires-Dist: a; extra == 'b'\n")
    prefix = install({"lib/toy-1.dist-info/METADATA": metadata})
    assert audit(prefix, "toy", {"requires": ["__glibc", "lib*", "torch"]}) == []
    fault = only_fault(prefix, requires=["__glibc", "torch"])
    assert "toy requires the unpromised libgcc, libstdcxx." in fault
    fault = only_fault(prefix, requires=["__glibc", "lib*"])
    assert "METADATA requires the unpromised torch." in fault


def test_a_package_without_elf_files_passes_unless_it_promises_gpu_code(install, tmp_path):
    (tmp_path / "text").write_text("ELF")
    prefix = install({"share/toy.txt": tmp_path / "text"}, [])
    assert audit(prefix, "toy", {"exports": []}) == []
    assert "holds no GPU code" in only_fault(prefix, gpu_code="90")
    assert "is not installed" in audit(prefix, "absent", {})[0]


def test_audits_run_side_by_side(link, install):
    prefix = install({LIBRARY: link(PLAIN)})
    promises = [{"exports": [glob]} for glob in ("toy_*", "other_*")] * 8
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda promised: audit(prefix, "toy", promised), promises))
    assert [len(faults) for faults in results] == [0, 1] * 8


def test_damage_gives_a_fault_and_never_an_exception(tools, link, install):
    library = link(PLAIN, nvcc(tools, "a", "sm_90", "-c"), BESIDE, "-s")
    prefix = install({LIBRARY: library})
    whole, promises = library.read_bytes(), {"gpu_code": "90-real", "exports": ["*"]}
    assert audit(prefix, "toy", promises) == []

    def faults_of(content):
        (prefix / LIBRARY).unlink()  # It is a hard link into the package cache.
        (prefix / LIBRARY).write_bytes(content)
        return audit(prefix, "toy", promises)

    generator = random.Random(0)
    for length in [4, 63, len(whole) - 1, *generator.sample(range(4, len(whole)), 30)]:
        [fault] = faults_of(whole[:length])
        assert "lib/libtoy.so cannot be read as an ELF file" in fault
    assert "no whole CUDA fatbin" in faults_of(whole.replace(b"\x50\xed\x55\xba", b"junk"))[0]

    noticed = 0
    # The tables that the audit reads lie at both ends of the file.
    places = [*range(4, 2000), *range(-2500, 0)]
    for _ in range(200):
        content = bytearray(whole)
        for place in generator.sample(places, 8):
            content[place] = generator.randrange(256)
        noticed += bool(faults_of(content))
    assert noticed > 50
