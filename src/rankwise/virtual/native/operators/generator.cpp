#include "generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "../core/device.h"

namespace rankwise {
namespace {

// CUDA's offsets are multiples of this.
constexpr uint64_t kOffsetStep = 4;

uint64_t scramble(uint64_t value) {  // SplitMix64's finaliser.
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(c10::DeviceIndex device)
      : GeneratorImpl(device_at(device), c10::DispatchKeySet(own_dispatch_key)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetStep == 0, "offset must be a multiple of 4");
    state_.offset = offset;
  }
  uint64_t get_offset() const override { return state_.offset; }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(&state_, state.data(), sizeof(State));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase state = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(State));
    return state.getIntrusivePtr();
  }

 private:
  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    copy->state_ = state_;
    return copy;
  }

  struct State {
    uint64_t seed;
    uint64_t offset;
  } state_{c10::default_rng_seed_val, 0};
};

// The CPU generator's own seeding keeps 32 bits, with which a long run would repeat its dropout masks.
at::Generator cpu_generator_for(uint64_t seed, uint64_t offset) {
  at::Generator generator = at::detail::createCPUGenerator(seed);
  auto* cpu = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = cpu->engine();
  at::mt19937_data_pod data = engine.data();
  uint64_t counter = scramble(scramble(seed) + offset);
  for (uint32_t& word : data.state_) word = static_cast<uint32_t>(scramble(counter += 0x9E3779B97F4A7C15));
  engine.set_data(data);
  cpu->set_engine(engine);
  return generator;
}

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<DeviceGenerator>(resolve(device));
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (int index = 0; index < kMaxDevices; ++index)
      all->push_back(at::make_generator<DeviceGenerator>(index));
    return all;
  }();
  return generators[resolve(device)];
}

at::Generator draw_from(at::Generator generator) {
  TORCH_CHECK(generator.device().type() == own_device_type, "Expected a '", own_device_type,
              "' device type for generator but found '", generator.device().type(), "'");
  std::lock_guard guard(generator.mutex());
  uint64_t offset = generator.get_offset();
  generator.set_offset(offset - offset % kOffsetStep + kOffsetStep);
  return cpu_generator_for(generator.current_seed(), offset);
}

// Seeds without starting the device, as torch.manual_seed() must. Covers devices that are added later.
RANKWISE_EXPORT void rankwise_seed_all(uint64_t seed) {
  const at::Generator* first = &default_generator(0);
  for (at::Generator generator : c10::ArrayRef(first, kMaxDevices)) {
    std::lock_guard guard(generator.mutex());
    generator.set_current_seed(seed);
  }
}

}  // namespace rankwise
