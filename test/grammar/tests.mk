TEST_DRIVERS += $(BUILD)/test/grammar/driver

$(BUILD)/test/grammar/driver: %: %.o $(BUILD)/libdeltad.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LDLIBS)
