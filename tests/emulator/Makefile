# Builds $(BUILD)/libapex.so.1 from the kernels' HIP side, for the CPU. It needs g++ 13 or later.
BUILD ?= ../../build/emulator
OPTIMIZE ?= -O1
CSRC := ../../csrc

kernels := $(filter-out $(CSRC)/kernels/platform/cuda%,$(wildcard $(CSRC)/kernels/*/*.cu))
objects := $(kernels:$(CSRC)/%.cu=$(BUILD)/%.o) $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard device/*.cpp))
# A shadow stack or a fortified longjmp would refuse the switch between lanes.
flags := -std=c++17 -march=native -fPIC -fvisibility=hidden -fno-strict-aliasing -MMD -MP \
  -fcf-protection=none -fno-extern-tls-init -D__HIPCC__ -DAPEX_HIP_ARCHITECTURES='"waves of 64"' \
  -Idevice -I$(CSRC)/kernels -I$(CSRC)/include

$(BUILD)/libapex.so.1: $(objects)
	$(CXX) -shared -static-libstdc++ -static-libgcc -Wl,--no-undefined \
	  -Wl,--version-script=$(CSRC)/kernels/exports.map $^ -ldl -pthread -o $@

$(BUILD)/prelude.h.gch: device/prelude.h Makefile
	@mkdir -p $(@D)
	$(CXX) $(flags) $(OPTIMIZE) -x c++-header $< -o $@

$(BUILD)/kernels/%.o: $(CSRC)/kernels/%.cu $(BUILD)/prelude.h.gch
	@mkdir -p $(@D)
	$(CXX) -I$(BUILD) $(flags) $(OPTIMIZE) -Winvalid-pch -include prelude.h -x c++ -c $< -o $@

$(BUILD)/device/%.o: device/%.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(flags) -O2 -c $< -o $@

-include $(objects:.o=.d) $(BUILD)/prelude.h.d
