// Kiln for C++17: handles that free themselves, and exceptions. Each method is the C call with the like name,
// and has its rules of ownership and threading. A handle that has been moved from may only be assigned or destroyed.
#ifndef KILN_KILN_HPP
#define KILN_KILN_HPP

#include <kiln/generate.h>
#include <kiln/refit.h>
#include <kiln/state.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace kiln {

using Shape = std::vector<int64_t>;

// What every failure throws.
class Error : public std::runtime_error {
  public:
    Error(kiln_code code, const std::string &message) : std::runtime_error(message), code_(code) {}
    kiln_code code() const noexcept { return code_; }

  private:
    kiln_code code_;
};

// Frees the status of a call to the C interface, and throws if it is a failure.
inline void check(kiln_status status) {
    std::unique_ptr<kiln_error, void (*)(kiln_status)> owner(status, kiln_status_free);
    if (status)
        throw Error(kiln_status_code(status), kiln_status_message(status));
}

namespace detail {

// Owns a C handle. It can be moved, but not copied.
template <typename Type, void (*destroy)(Type *)> class Handle {
  public:
    // For the calls that have no method here.
    Type *get() const noexcept { return pointer_.get(); }

  protected:
    template <typename Create, typename... Arguments> explicit Handle(Create create, Arguments... arguments) {
        Type *pointer = nullptr;
        check(create(arguments..., &pointer));
        pointer_.reset(pointer);
    }

  private:
    struct Destroy {
        void operator()(Type *pointer) const noexcept { destroy(pointer); }
    };
    std::unique_ptr<Type, Destroy> pointer_;
};

} // namespace detail

// Belongs to one thread at a time.
class Options : public detail::Handle<kiln_options, kiln_options_destroy> {
  public:
    Options() : Handle(kiln_options_create) {}

    Options &set(const std::string &name, const std::string &value) {
        check(kiln_options_set(get(), name.c_str(), value.c_str()));
        return *this;
    }
    Options &set_shape(const std::string &input, const Shape &min, const Shape &opt, const Shape &max,
                       int profile = 0) {
        if (min.size() != opt.size() || opt.size() != max.size())
            throw Error(KILN_INVALID_ARGUMENT, "the min, opt and max shapes of input \"" + input + "\" differ in rank");
        check(kiln_options_set_shape(get(), profile, input.c_str(), static_cast<int>(opt.size()), min.data(),
                                     opt.data(), max.data()));
        return *this;
    }
    Options &set_type(const std::string &tensor, kiln_dtype dtype) {
        check(kiln_options_set_type(get(), tensor.c_str(), dtype));
        return *this;
    }
    // `log` must not throw, and `user` must outlive the engine and its contexts.
    Options &set_log(kiln_log_level level, kiln_log_fn log, void *user = nullptr) {
        kiln_options_set_log(get(), level, log, user);
        return *this;
    }
};

struct TensorInfo {
    std::string name;
    kiln_dtype dtype;
    Shape shape; // -1 where the size is dynamic
};

// Immutable, so threads may share it.
class Engine : public detail::Handle<kiln_engine, kiln_engine_destroy> {
  public:
    static Engine build(const std::string &model_path, const Options &options = {}) {
        return Engine(kiln_engine_build, model_path.c_str(), options.get());
    }
    static Engine build_from_memory(const void *model, size_t size, const Options &options = {}) {
        return Engine(kiln_engine_build_from_memory, model, size, options.get());
    }
    static Engine load(const std::string &path, const Options &options = {}) {
        return Engine(kiln_engine_load, path.c_str(), options.get());
    }
    static Engine load_from_memory(const void *data, size_t size, const Options &options = {}) {
        return Engine(kiln_engine_load_from_memory, data, size, options.get());
    }

    // Each gives a new engine.
    Engine refit(const std::vector<kiln_tensor> &weights, const Options &options = {}) const {
        return Engine(kiln_engine_refit, get(), weights.data(), static_cast<int>(weights.size()), options.get());
    }
    Engine refit_from_model(const std::string &model_path, const Options &options = {}) const {
        return Engine(kiln_engine_refit_from_model, get(), model_path.c_str(), options.get());
    }
    Engine refit_from_memory(const void *model, size_t size, const Options &options = {}) const {
        return Engine(kiln_engine_refit_from_memory, get(), model, size, nullptr, options.get());
    }

    void save(const std::string &path) const { check(kiln_engine_save(get(), path.c_str())); }
    std::string device() const { return kiln_engine_device(get()); }
    size_t memory_size() const { return kiln_engine_memory_size(get()); }
    std::vector<TensorInfo> inputs() const { return list(kiln_engine_input); }
    std::vector<TensorInfo> outputs() const { return list(kiln_engine_output); }
    std::vector<TensorInfo> state() const { return list(kiln_engine_state); }
    std::vector<TensorInfo> weights() const { return list(kiln_engine_weight); }
    std::string describe() const {
        const char *json = nullptr;
        check(kiln_engine_describe(get(), &json));
        return json;
    }

  private:
    using Handle::Handle;

    std::vector<TensorInfo> list(const kiln_tensor_info *(*tensor)(const kiln_engine *, int)) const {
        std::vector<TensorInfo> tensors;
        while (const kiln_tensor_info *info = tensor(get(), static_cast<int>(tensors.size())))
            tensors.push_back({info->name, info->dtype, Shape(info->shape, info->shape + info->rank)});
        return tensors;
    }
};

// Belongs to one thread at a time. It may outlive its engine.
class Context : public detail::Handle<kiln_context, kiln_context_destroy> {
  public:
    explicit Context(const Engine &engine) : Handle(kiln_context_create, engine.get()), tensors_(engine.inputs()) {
        for (TensorInfo &output : engine.outputs())
            tensors_.push_back(std::move(output));
        for (TensorInfo &state : engine.state())
            tensors_.push_back(std::move(state));
    }

    void set(const std::string &name, const std::string &value) {
        check(kiln_context_set(get(), name.c_str(), value.c_str()));
    }
    void set_shape(const std::string &input, const Shape &shape) {
        check(kiln_context_set_shape(get(), input.c_str(), static_cast<int>(shape.size()), shape.data()));
    }
    Shape shape(const std::string &name) {
        Shape sizes(KILN_MAX_RANK);
        check(kiln_context_get_shape(get(), name.c_str(), sizes.data()));
        for (const TensorInfo &tensor : tensors_)
            if (tensor.name == name)
                sizes.resize(tensor.shape.size());
        return sizes;
    }

    // The buffer must stay where it is while runs use it. An input is only read; an output must be writable.
    void bind(const std::string &name, const void *data, size_t size, kiln_memory memory) {
        check(kiln_context_bind(get(), name.c_str(), const_cast<void *>(data), size, memory));
    }
    template <typename Element> void bind(const std::string &name, std::vector<Element> &host) {
        bind(name, host.data(), host.size() * sizeof(Element), KILN_MEMORY_HOST);
    }
    void read(const std::string &output, void *data, size_t size, kiln_memory memory) {
        check(kiln_context_read(get(), output.c_str(), data, size, memory));
    }
    void set_memory(void *data, size_t size) { check(kiln_context_set_memory(get(), data, size)); }

    void read_state(const std::string &name, void *data, size_t size, kiln_memory memory) {
        check(kiln_context_read_state(get(), name.c_str(), data, size, memory));
    }
    void write_state(const std::string &name, const Shape &shape, const void *data, size_t size, kiln_memory memory) {
        check(kiln_context_write_state(get(), name.c_str(), static_cast<int>(shape.size()), shape.data(), data, size,
                                       memory));
    }
    void reset_state() { check(kiln_context_reset_state(get())); }

    void run() { check(kiln_context_run(get())); }
    void enqueue(void *stream) { check(kiln_context_enqueue(get(), stream)); }
    void synchronize() { check(kiln_context_synchronize(get())); }
    // Safe from any thread.
    void cancel() noexcept { kiln_context_cancel(get()); }

  private:
    std::vector<TensorInfo> tensors_;
};

// Belongs to one thread at a time.
class Generator : public detail::Handle<kiln_generator, kiln_generator_destroy> {
  public:
    using Tokens = std::vector<int64_t>;

    explicit Generator(const std::string &path, const Options &options = {})
        : Handle(kiln_generator_create, path.c_str(), options.get()) {}

    Generator &set(const std::string &name, const std::string &value) {
        check(kiln_generator_set(get(), name.c_str(), value.c_str()));
        return *this;
    }
    void start(const std::vector<Tokens> &prompts) {
        Shape lengths(prompts.size());
        std::vector<kiln_tensor> tensors;
        for (size_t i = 0; i < prompts.size(); i++) {
            lengths[i] = static_cast<int64_t>(prompts[i].size());
            tensors.push_back({"", KILN_INT64, 1, &lengths[i], prompts[i].data(), prompts[i].size() * sizeof(int64_t)});
        }
        count_ = unfinished_ = 0;
        check(kiln_generator_start(get(), static_cast<int>(tensors.size()), tensors.data()));
        count_ = unfinished_ = static_cast<int>(tensors.size());
    }
    // Gives each prompt's next token, or KILN_NO_TOKEN. False if all had ended before.
    bool next(Tokens &tokens) {
        if (!unfinished_)
            return false;
        tokens.resize(static_cast<size_t>(count_));
        check(kiln_generator_next(get(), tokens.data(), &unfinished_));
        return true;
    }

  private:
    int count_ = 0, unfinished_ = 0;
};

// Memory on an engine's device, for programs that do not use CUDA themselves. It must not outlive the engine.
class DeviceBuffer {
  public:
    DeviceBuffer(const Engine &engine, size_t size) : data_(nullptr, Free{engine.get()}), size_(size) {
        void *data = nullptr;
        check(kiln_device_allocate(engine.get(), size, &data));
        data_.reset(data);
    }

    void *data() const noexcept { return data_.get(); }
    size_t size() const noexcept { return size_; }
    // The other side may be host or device memory. Both wait.
    void copy_from(const void *source, size_t size) { copy(data(), source, size); }
    void copy_to(void *destination, size_t size) const { copy(destination, data(), size); }

  private:
    struct Free {
        const kiln_engine *engine;
        void operator()(void *data) const noexcept { kiln_device_free(engine, data); }
    };

    void copy(void *to, const void *from, size_t size) const {
        if (size > size_)
            throw Error(KILN_INVALID_ARGUMENT,
                        "a copy of " + std::to_string(size) + " bytes overruns a buffer of " + std::to_string(size_));
        check(kiln_device_copy(data_.get_deleter().engine, to, from, size));
    }

    std::unique_ptr<void, Free> data_;
    size_t size_;
};

} // namespace kiln

#endif
