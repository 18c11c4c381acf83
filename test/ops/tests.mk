TEST_DRIVERS += $(BUILD)/test/ops/faulty

$(BUILD)/test/ops/faulty: %: %.o $(BUILD)/server/main.o $(BUILD)/libdeltad.a
	$(CC) $(CFLAGS) $(LDFLAGS) -Wl,--wrap=engine_start -o $@ $^ $(LDLIBS)
