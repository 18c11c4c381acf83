# It lies in $(BUILD) itself, because a program looks for the CUDA back end beside it.
GPU_TESTS += $(BUILD)/test_runner_gpu

$(BUILD)/test_runner_gpu: $(BUILD)/test/runner/test_runner_gpu.o $(BUILD)/libsupport.a $(BUILD)/libdeltad.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LDLIBS) -lcriterion
