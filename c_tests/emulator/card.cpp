// A GPU for the mock driver that interprets the PTX of the library's build.
//
// COLI_TEST_CARD  one of `MODELS`, and after a comma any other number of SMs
// COLI_TEST_PTX   a folder under which the build left its PTX beside its fatbins
#include "mock_driver/card.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <memory>

#include "decoder.hpp"

constexpr size_t KIB = 1 << 10, MIB = 1 << 20, GIB = 1 << 30;
// What a kernel may use without asking.
constexpr size_t DEFAULT_SHARED_BYTES = 48 * KIB;

struct Model {
    const char *name;
    Card card;
    size_t max_shared_bytes;
    // A module's PTX is the first of these that the build has.
    const char *architectures;
};

static const Model MODELS[] = {
    {"p100", {60, 60, 56, 4 * MIB, 16 * GIB}, 48 * KIB, "60"},
    {"v100", {70, 70, 80, 6 * MIB, 16 * GIB}, 96 * KIB, "70"},
    {"t4", {75, 75, 40, 4 * MIB, 16 * GIB}, 64 * KIB, "75"},
    {"a100", {80, 80, 108, 40 * MIB, 40 * GIB}, 163 * KIB, "80"},
    {"rtx3050", {86, 80, 20, 2 * MIB, 8 * GIB}, 99 * KIB, "80"},
    {"rtx4090", {89, 80, 128, 72 * MIB, 24 * GIB}, 99 * KIB, "89 80"},
    {"h100", {90, 90, 132, 50 * MIB, 80 * GIB}, 227 * KIB, "90a"},
    {"rtx5090", {120, 100, 170, 96 * MIB, 32 * GIB}, 99 * KIB, "100"},
};

struct Module {
    explicit Module(const std::string &path) : name(std::filesystem::path(path).stem()), ptx(path) {
    }

    std::string name;
    Ptx ptx;
    Decoder::Variables variables;
    std::map<std::string, uint32_t> numbers;
};

struct Entry {
    Module *module;
    std::string name;
    std::optional<size_t> allowed_shared_bytes;
    std::optional<Kernel> decoded;

    const Kernel &kernel() {
        return decoded ? *decoded
                       : decoded.emplace(Decoder::decode(module->ptx, name, module->variables));
    }
};

struct Launch {
    Entry *entry;
    Grid grid;
    std::vector<uint8_t> params;
};

// The driver's lock guards these. They outlive the library's threads, so they are never destroyed.
static auto &by_path = *new std::map<std::string, Module>;
static auto &modules = *new std::map<uint64_t, Module *>;
static auto &entries = *new std::deque<Entry>;
static auto &graphs = *new std::map<uint64_t, std::vector<Launch>>;

// No fault may pass for a refusal that a test expects, so each ends the program.
template <class Body> static auto or_abort(const std::string &subject, Body body) {
    try {
        return body();
    } catch (const std::exception &error) {
        std::cerr << "EMULATOR: " << subject << ": " << error.what() << std::endl;
        abort();
    }
}

static std::string setting(const char *name) {
    return getenv(name) ? getenv(name) : throw Fault(std::string(name) + " is not set");
}

static const Model &model() {
    static const Model chosen = or_abort("COLI_TEST_CARD", [] {
        const std::vector<std::string> words = split(setting("COLI_TEST_CARD"), ",");
        const Model *found = std::ranges::find(MODELS, words.at(0), &Model::name);
        Model named = found != std::end(MODELS) ? *found : throw Fault("no such card");
        named.card.multiprocessors =
            words.size() > 1 ? std::stoi(words[1]) : named.card.multiprocessors;
        return named;
    });
    return chosen;
}

const Card *card() {
    return &model().card;
}

void card_fill(uint64_t start, size_t bytes) {
    poison(reinterpret_cast<void *>(start), bytes);
}

// The fatbins are compressed, so an image only tells which module it is.
static std::string ptx_path(const void *image) {
    constexpr size_t SIZE_FIELD = 8, HEADER_BYTES = 16;
    uint64_t payload_bytes;
    memcpy(&payload_bytes, static_cast<const char *>(image) + SIZE_FIELD, sizeof payload_bytes);
    const std::string_view bytes(static_cast<const char *>(image), HEADER_BYTES + payload_bytes);
    for (const auto &file :
         std::filesystem::recursive_directory_iterator(setting("COLI_TEST_PTX"))) {
        if (file.path().extension() != ".fatbin" || file.file_size() != bytes.size() ||
            read_file(file.path()) != bytes) {
            continue;
        }
        for (const std::string &architecture : split(model().architectures, " ")) {
            const std::string stem = std::filesystem::path(file).replace_extension();
            if (std::string path = stem + "-" + architecture + ".ptx";
                std::filesystem::exists(path)) {
                return path;
            }
        }
    }
    throw Fault("the folder lacks a module of this library, or its PTX for this card");
}

void card_load(uint64_t module, const void *image) {
    static auto &paths = *new std::map<const void *, std::string>;
    or_abort("COLI_TEST_PTX", [&] {
        const std::string &path =
            paths.contains(image) ? paths[image] : paths[image] = ptx_path(image);
        modules[module] = &by_path.try_emplace(path, path).first->second;
    });
}

uint32_t card_find(uint64_t handle, const char *name) {
    Module *module = modules.at(handle);
    if (module->ptx.functions.contains(name) && !module->numbers.contains(name)) {
        entries.push_back({module, name, {}, {}});
        module->numbers[name] = entries.size();
    }
    return module->numbers.contains(name) ? module->numbers[name] : 0;
}

bool card_allow_shared_bytes(uint32_t number, int bytes) {
    entries.at(number - 1).allowed_shared_bytes = bytes;
    return size_t(bytes) <= model().max_shared_bytes;
}

static void execute(const Launch &launch) {
    or_abort(launch.entry->name + " of " + launch.entry->module->name, [&] {
        run(launch.entry->kernel(), launch.grid, launch.params, [](uint64_t address) {
            Range range;
            return find_bounds(address, &range.start, &range.end) ? range : Range();
        });
    });
}

bool card_launch(uint32_t number, const LaunchShape *shape, const void *params, uint64_t graph) {
    Entry &entry = entries.at(number - 1);
    const Kernel &kernel = *or_abort(entry.name, [&] { return &entry.kernel(); });
    const size_t static_bytes = kernel.dynamic_shared_start - SHARED_START;
    const size_t allowed = entry.allowed_shared_bytes.value_or(DEFAULT_SHARED_BYTES - static_bytes);
    if (shape->block[0] > kernel.max_threads || shape->shared_bytes > allowed ||
        shape->grid[0] % kernel.cluster_blocks != 0 ||
        static_bytes + allowed > model().max_shared_bytes) {
        return false;
    }
    const auto *bytes = static_cast<const uint8_t *>(params);
    const Launch launch{&entry,
                        {shape->grid[0], shape->block[0], shape->shared_bytes},
                        {bytes, bytes + kernel.param_bytes}};
    if (graph != 0) {
        graphs[graph].push_back(launch);
    } else {
        execute(launch);
    }
    return true;
}

void card_instantiate(uint64_t graph, uint64_t executable) {
    graphs[executable] = std::move(graphs[graph]);
}

void card_replay(uint64_t executable) {
    std::ranges::for_each(graphs.at(executable), execute);
}
