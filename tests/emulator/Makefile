# Builds $(BUILD)/libapex.so.1 from the kernels' HIP side, for the CPU. run.py calls it.
BUILD ?= ../../build/emulator/quick
OPTIMIZE ?= -O0
CSRC := ../../csrc

sources := $(filter-out $(CSRC)/kernels/platform/cuda%,$(wildcard $(CSRC)/kernels/*/*.cu))
kernels := $(sources:$(CSRC)/%.cu=$(BUILD)/%.o)
device := $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard device/*.cpp))
runtime := $(BUILD)/kernels/common/runtime.o $(BUILD)/kernels/platform/hip_failures.o
# A shadow stack or a fortified longjmp would refuse the switch between lanes.
flags := -std=c++17 -march=native -fPIC -fvisibility=hidden -fno-strict-aliasing -MMD -MP \
  -fcf-protection=none -fno-extern-tls-init -D__HIPCC__ -DAPEX_HIP_ARCHITECTURES='"waves of 64"' \
  -Idevice -I$(CSRC)/kernels -I$(CSRC)/include

compile = $(CXX) -I$(BUILD) $(flags) $(OPTIMIZE) -Winvalid-pch -include prelude.h -x c++ -c $< -o $@
link = $(CXX) -shared -static-libstdc++ -static-libgcc -Wl,--no-undefined \
  -Wl,--version-script=$(CSRC)/kernels/exports.map $^ -ldl -pthread -o $@

$(BUILD)/libapex.so.1: $(kernels) $(device)
	$(link)

$(BUILD)/libfaults.so: $(BUILD)/faults.o $(runtime) $(device)
	$(link)

$(BUILD)/prelude.h.gch: device/prelude.h Makefile
	@mkdir -p $(@D)
	$(CXX) $(flags) $(OPTIMIZE) -x c++-header $< -o $@

$(BUILD)/kernels/%.o: $(CSRC)/kernels/%.cu $(BUILD)/prelude.h.gch
	@mkdir -p $(@D)
	$(compile)

$(BUILD)/faults.o: faults.cu $(BUILD)/prelude.h.gch
	$(compile)

$(BUILD)/device/%.o: device/%.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(flags) -O2 -c $< -o $@

-include $(kernels:.o=.d) $(device:.o=.d) $(BUILD)/prelude.h.d
