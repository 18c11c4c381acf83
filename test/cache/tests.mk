TEST_DRIVERS += $(BUILD)/test/cache/plan_time

$(BUILD)/test/cache/plan_time: %: %.o $(BUILD)/libsupport.a $(BUILD)/libdeltad.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LDLIBS)
