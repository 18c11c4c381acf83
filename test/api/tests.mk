TEST_DRIVERS += $(BUILD)/test/api/scripted

$(BUILD)/test/api/scripted: %: %.o $(BUILD)/server/main.o $(BUILD)/libdeltad.a
	$(CC) $(CFLAGS) $(LDFLAGS) -Wl,--wrap=engine_submit_together,--wrap=served_model_open -o $@ $^ $(LDLIBS)
